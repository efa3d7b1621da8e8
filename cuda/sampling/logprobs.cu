// The log-probability of one token in each row of logits, and of the row's n likeliest tokens.
//
// Grid: rows. A block selects the n tokens (select.cuh), and a thread puts each in its place by
// counting those that rank above it.
#include "sampling/select.cuh"
#include "sampling/slots.cuh"

// The softmax of the logits at or above `cutoff`. At temperature 0, it is all on the chosen token.
struct Distribution {
    const float* logits;
    float temperature;
    float cutoff;
};

INLINE void report(const Distribution& distribution, int vocab, int chosen, int count, Logprob* out) {
    __shared__ u64 likeliest[MAX_LOGPROBS];
    __shared__ int found;
    if (threadIdx.x == 0) found = 0;
    LogitsRow row(distribution.logits, vocab);
    for (int first = 0; first < row.chunks; first += THREADS / ChunkShare::LANES) {
        const ChunkShare share(row.logits, vocab, first + threadIdx.x / ChunkShare::LANES);
        const u32 top_key = share.top_key();
        if (threadIdx.x % ChunkShare::LANES == 0 && share.chunk < row.chunks) row.maxima[share.chunk] = top_key;
    }
    row.open();

    const float temperature = distribution.temperature;
    const u32 cutoff = key_of(distribution.cutoff);
    row.narrow(cutoff);
    const float log_mass = temperature == 0 ? 0 : logf(row.mass(temperature));
    const auto logprob = [&](int token, u32 key) -> Logprob {
        if (temperature == 0) return {token, token == chosen ? 0 : -INF};
        return {token, key >= cutoff ? row.tempered(key, temperature) - log_mass : -INF};
    };
    if (threadIdx.x == 0) out[0] = logprob(chosen, key_of(row.logits[chosen]));
    if (count == 0) return;

    // Among the logits that tie for the last place, the lowest ids win.
    row.floor = LOWEST_KEY;
    row.keep_top(count);
    const u32 last_id = radix_select(count, [&](auto offer) {
        row.for_each([&](int token, u32 key) { offer(key > row.floor ? ~0u : ~u32(token + 1), 1); });
    });
    row.for_each([&](int token, u32 key) {
        if (key > row.floor || ~u32(token + 1) >= last_id) likeliest[atomicAdd(&found, 1)] = ranked(key, token);
    });
    __syncthreads();

    for (int i = threadIdx.x; i < count; i += THREADS) {
        const u64 own = likeliest[i];
        int place = 0;
        for (int j = 0; j < count; ++j) place += likeliest[j] > own;
        out[1 + place] = logprob(token_of(own), u32(own >> 32));
    }
}

struct LogprobsArgs {
    Slots slots;
    const float* raw;
    const float* processed;
    const SampledToken* sampled;
    const float* cutoffs;
    Logprob* out;
    int vocab;
    int raw_stride;
    int processed_stride;
};

// For drawn tokens.
extern "C" __global__ void __launch_bounds__(THREADS, 2) logprobs(const __grid_constant__ LogprobsArgs args) {
    take_turn();
    const i64 row = blockIdx.x;
    const Sample sample = args.slots.samples[row];
    if (sample.slot == PADDING) return;
    const Settings& settings = args.slots.settings[sample.slot];
    if (settings.logprobs < 0) return;
    const Distribution distribution =
        settings.processed_logprobs
            ? Distribution{args.processed + row * args.processed_stride, settings.temperature, args.cutoffs[row]}
            : Distribution{args.raw + row * args.raw_stride, 1, -INF};
    report(distribution, args.vocab, args.sampled[row].token, settings.logprobs, args.out + sample.logprobs_at);
}

struct ScoreArgs {
    const float* logits;
    const int* targets;
    Logprob* out;
    int vocab;
    int stride;
    int count;
};

// For a prompt's tokens.
extern "C" __global__ void __launch_bounds__(THREADS, 2) score(const __grid_constant__ ScoreArgs args) {
    take_turn();
    const i64 row = blockIdx.x;
    report({args.logits + row * args.stride, 1, -INF}, args.vocab, args.targets[row], args.count,
           args.out + row * (1 + args.count));
}
