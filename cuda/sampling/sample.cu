// Draws a token from each row of logits, after top-k, top-p and min-p.
//
// The whole GPU reads the logits once, for the chunks' maxima. Then one block a row finds the cutoff
// (select.cuh) and draws by the Gumbel-max trick: argmax(logit / T + noise) is distributed as the
// softmax. A token's noise depends only on the seed, the position and the token.
#include "common/philox.cuh"
#include "sampling/select.cuh"
#include "sampling/slots.cuh"

struct SampleArgs {
    Slots slots;
    const float* logits;
    int* maxima;  // [rows][chunks], from the first kernel to the second
    SampledToken* sampled;
    float* cutoffs;
    int vocab;
    int stride;
};

// Grid: (groups of 32 chunks, rows). A warp owns four chunks.
extern "C" __global__ void __launch_bounds__(256) scan_logits(const __grid_constant__ SampleArgs args) {
    start_next_kernel();
    wait_for_inputs();
    find_chunk_maxima<4>(args.logits + i64(blockIdx.y) * args.stride, args.vocab,
                         blockIdx.x * 32 + threadIdx.x / 32 * 4,
                         reinterpret_cast<u32*>(args.maxima) + i64(blockIdx.y) * ceil_div(args.vocab, CHUNK));
}

INLINE void filter(LogitsRow& row, const Settings& settings) {
    const float temperature = settings.temperature;
    if (0 < settings.top_k && settings.top_k < row.vocab) row.keep_top(settings.top_k);
    else row.narrow(LOWEST_KEY);

    if (settings.top_p < 1) {
        constexpr float WHOLE = 0x1p31f;  // a probability of 1, as a weight
        const float scale = WHOLE / row.mass(temperature);
        row.keep(u32(settings.top_p * WHOLE) + 1,
                 [&](u32 key) { return __float2uint_rn(__expf(row.tempered(key, temperature)) * scale); });
    }
    if (settings.min_p > 0) row.narrow(key_of(logit_of(row.top_key) + temperature * logf(settings.min_p)));
}

INLINE int draw(const LogitsRow& row, const Settings& settings, int position) {
    constexpr float HOPELESS = -20;  // noise lies between -2.9 and 16.7
    u64 best = 0;
    row.for_each_quad([&](int first, const float (&quad)[4]) {
        const u32 top = key_of(fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3])));
        if (top < row.floor || row.tempered(top, settings.temperature) < HOPELESS) return;
        const uint4 random = philox(first / 4, position, settings.seed);
        const u32 words[4] = {random.x, random.y, random.z, random.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 key = key_of(quad[i]);
            if (key < row.floor) continue;
            const float noise = -logf(-logf(uniform(words[i])));
            best = max(best, ranked(key_of(row.tempered(key, settings.temperature) + noise), first + i));
        }
    });
    return token_of(max_over_block(best));
}

INLINE int draw_greedily(LogitsRow& row) {
    row.narrow(row.top_key);
    u64 best = 0;
    row.for_each([&](int token, u32 key) { best = max(best, ranked(key, token)); });
    return token_of(max_over_block(best));
}

// Grid: rows.
extern "C" __global__ void __launch_bounds__(THREADS, 2) sample(const __grid_constant__ SampleArgs args) {
    take_turn();
    const Sample sample = args.slots.samples[blockIdx.x];
    if (sample.slot == PADDING) return;
    const Settings settings = args.slots.settings[sample.slot];

    LogitsRow row(args.logits + i64(blockIdx.x) * args.stride, args.vocab);
    for (int chunk = threadIdx.x; chunk < row.chunks; chunk += THREADS)
        row.maxima[chunk] = args.maxima[i64(blockIdx.x) * row.chunks + chunk];
    row.open();

    SampledToken result = {0, CONTINUE};
    if (row.top_key >= INFINITE_KEY) result.outcome = NOT_FINITE;
    else if (row.top_key == LOWEST_KEY) result.outcome = NOTHING_ALLOWED;
    else if (settings.temperature == 0) result.token = draw_greedily(row);
    else {
        filter(row, settings);
        result.token = draw(row, settings, sample.length);
    }
    if (threadIdx.x == 0) args.sampled[blockIdx.x] = result, args.cutoffs[blockIdx.x] = logit_of(row.floor);
}
