// Draws a token from each row of logits, after top-k, top-p and min-p.
//
// The whole GPU reads the logits once, for the chunks' maxima and summaries. Then one block a row finds the
// cutoff (select.cuh), if it needs one, and draws (draw.cuh).
#include "sampling/draw.cuh"
#include "sampling/slots.cuh"

struct SampleArgs {
    Slots slots;
    const float* logits;
    int* maxima;              // [rows][chunks], from the first kernel to the second
    ChunkSummary* summaries;  // likewise, for rows that sample without top-k
    SampledToken* sampled;
    float* cutoffs;
    int all_cutoffs;
    int vocab;
    int stride;
};

INLINE bool has_top_k(const Settings& settings, int vocab) { return 0 < settings.top_k && settings.top_k < vocab; }

// Grid: (groups of 32 chunks, rows).
extern "C" __global__ void __launch_bounds__(256, 6) scan_logits(const __grid_constant__ SampleArgs args) {
    start_next_kernel();
    wait_for_inputs();
    const Sample sample = args.slots.samples[blockIdx.y];
    const ChunkShare share(args.logits + i64(blockIdx.y) * args.stride, args.vocab,
                           blockIdx.x * 32 + threadIdx.x / ChunkShare::LANES);
    const Settings settings = args.slots.settings[sample.slot == PADDING ? 0 : sample.slot];  // while the logits load
    const int chunks = ceil_div(args.vocab, CHUNK);
    const i64 place = i64(blockIdx.y) * chunks + share.chunk;
    const bool writes = threadIdx.x % ChunkShare::LANES == 0 && share.chunk < chunks;

    const u32 top_key = share.top_key();
    if (writes) args.maxima[place] = top_key;
    if (sample.slot == PADDING || settings.temperature == 0 || has_top_k(settings, args.vocab)) return;
    const ChunkSummary summary = summarize(share, top_key, settings, sample.length);
    if (writes) args.summaries[place] = summary;
}

INLINE u32 min_p_floor(const LogitsRow& row, const Settings& settings) {
    if (settings.min_p <= 0) return LOWEST_KEY;
    return key_of(logit_of(row.top_key) + settings.temperature * logf(settings.min_p));
}

// Raises the floor to the cutoff.
INLINE void filter(LogitsRow& row, const Settings& settings) {
    const float temperature = settings.temperature;
    if (has_top_k(settings, row.vocab)) row.keep_top(settings.top_k);
    else row.narrow(LOWEST_KEY);

    if (settings.top_p < 1) {
        const float scale = WHOLE / row.mass(temperature);
        row.keep(u32(settings.top_p * WHOLE) + 1,
                 [&](u32 key) { return __float2uint_rn(__expf(row.tempered(key, temperature)) * scale); });
    }
    if (settings.min_p > 0) row.narrow(min_p_floor(row, settings));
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
    LogitsRow row(args.logits + i64(blockIdx.x) * args.stride, args.vocab);
    const i64 first_chunk = i64(blockIdx.x) * row.chunks;
    for (int chunk = threadIdx.x; chunk < row.chunks; chunk += THREADS)
        row.maxima[chunk] = args.maxima[first_chunk + chunk];
    if (sample.slot == PADDING) return;
    const Settings settings = args.slots.settings[sample.slot];
    const bool wants_cutoff = args.all_cutoffs || settings.processed_logprobs;
    row.open();

    SampledToken result = {0, CONTINUE};
    if (row.top_key >= INFINITE_KEY) result.outcome = NOT_FINITE;
    else if (row.top_key == LOWEST_KEY) result.outcome = NOTHING_ALLOWED;
    else if (settings.temperature == 0) result.token = draw_greedily(row);
    else {
        if (has_top_k(settings, args.vocab) || wants_cutoff) filter(row, settings);
        if (has_top_k(settings, args.vocab)) result.token = token_of(draw(row, settings, sample.length));
        else {
            // This draw ignores the cutoff, so that asking for one never changes the token. The two round
            // differently, and if they disagree, the cutoff gives way.
            SummarizedRow whole = {row, args.summaries + first_chunk, settings, sample.length};
            whole.row.floor = min_p_floor(row, settings);
            result.token = whole.draw_from_nucleus();
            if (wants_cutoff) row.floor = min(row.floor, key_of(row.logits[result.token]));
        }
    }
    if (threadIdx.x == 0) args.sampled[blockIdx.x] = result;
    if (threadIdx.x == 0 && wants_cutoff) args.cutoffs[blockIdx.x] = logit_of(row.floor);
}
