// A request's rules: what changes its logits before sampling, and what ends it afterwards.
#include "common/threads.cuh"
#include "sampling/slots.cuh"

struct ProcessArgs {
    Slots slots;
    const float* logits;
    const int* masks;  // or null
    float* out;
    int vocab;
    int stride;
};

constexpr int SLICE = 4096;
constexpr int THREADS = 256;

// Biases, penalties, bans and the grammar's mask.
//
// Grid: (slices of the vocabulary, rows). A block goes through the whole history and all the rules,
// and notes what concerns its slice. So no counts are kept from step to step.
extern "C" __global__ void __launch_bounds__(THREADS) process(const __grid_constant__ ProcessArgs args) {
    constexpr u32 IN_PROMPT = 1u << 31, FORBIDDEN = 1u << 30, OUTPUT_COUNT = FORBIDDEN - 1;
    __shared__ u32 notes[SLICE];
    __shared__ float biases[SLICE];
    take_turn();
    const Sample sample = args.slots.samples[blockIdx.y];
    if (sample.slot == PADDING) return;
    const Settings settings = args.slots.settings[sample.slot];
    const int first = blockIdx.x * SLICE;
    const i64 row = i64(blockIdx.y) * args.stride;

    float logits[SLICE / THREADS];
#pragma unroll
    for (int j = 0; j < SLICE / THREADS; ++j) {
        const int i = j * THREADS + threadIdx.x, token = first + i;
        bool allowed = true;
        if (token < args.vocab) {
            logits[j] = args.logits[row + token];
            if (settings.guided && args.masks)
                allowed = args.masks[i64(blockIdx.y) * ceil_div(args.vocab, 32) + token / 32] >> token % 32 & 1;
        }
        notes[i] = allowed ? 0 : FORBIDDEN;
        biases[i] = 0;
    }
    __syncthreads();

    if (settings.repetition_penalty != 1 || settings.presence_penalty != 0 || settings.frequency_penalty != 0) {
        const int* history = args.slots.history_of(sample);
#pragma unroll 4
        for (int position = threadIdx.x; position < sample.length; position += THREADS) {
            const u32 i = history[position] - first;
            if (i >= SLICE) continue;
            if (position < settings.prompt_length) atomicOr(notes + i, IN_PROMPT);
            else atomicAdd(notes + i, 1);
        }
    }
    for (int index = threadIdx.x; index < settings.rule_count; index += THREADS) {
        const Rule rule = args.slots.rule(sample, index);
        const u32 i = rule.token - first;
        if (i >= SLICE || !args.slots.applies(rule, sample)) continue;
        if (rule.kind == BIAS) biases[i] = rule.value;
        if (rule.kind == BAN || rule.kind == HOLD && sample.length < settings.min_length)
            atomicOr(notes + i, FORBIDDEN);
    }
    __syncthreads();

#pragma unroll
    for (int j = 0; j < SLICE / THREADS; ++j) {
        const int i = j * THREADS + threadIdx.x;
        if (first + i >= args.vocab) break;
        const u32 note = notes[i], count = note & OUTPUT_COUNT;
        float logit = logits[j] + biases[i];
        if (note & ~FORBIDDEN)
            logit = logit < 0 ? logit * settings.repetition_penalty : logit / settings.repetition_penalty;
        if (count) logit -= settings.presence_penalty + settings.frequency_penalty * count;
        args.out[row + first + i] = note & FORBIDDEN && logit < INF ? -INF : logit;
    }
}

struct CommitArgs {
    Slots slots;
    SampledToken* sampled;
    int* lengths;
    int rows;
};

// STOP or LENGTH if the sequence ends with this token, and otherwise CONTINUE. The whole warp takes part.
INLINE int outcome_after(const Slots& slots, const Sample& sample, int token) {
    const Settings& settings = slots.settings[sample.slot];
    bool stops = false;
    for (int index = threadIdx.x; index < settings.rule_count; index += 32) {
        const Rule rule = slots.rule(sample, index);
        stops |= rule.kind == STOP_AT && rule.token == token && slots.applies(rule, sample);
    }
    return __any_sync(ALL_LANES, stops) ? STOP : sample.length + 1 >= settings.max_length ? LENGTH : CONTINUE;
}

// Appends each sequence's sampled tokens to its history, for as long as they equal the drafts that are there.
//
// Grid: rows. The warp of a sequence's first row goes through all of that sequence's rows.
extern "C" __global__ void commit(const __grid_constant__ CommitArgs args) {
    take_turn();
    const Sample* samples = args.slots.samples;
    const int slot = samples[blockIdx.x].slot;
    if (slot == PADDING || blockIdx.x > 0 && samples[blockIdx.x - 1].slot == slot) return;

    bool kept = true;
    for (int row = blockIdx.x; row < args.rows && samples[row].slot == slot; ++row) {
        const Sample sample = samples[row];
        int* next = args.slots.history_of(sample) + sample.length;
        const int draft = *next;
        SampledToken result = args.sampled[row];
        const bool valid = kept && result.outcome == CONTINUE;
        if (valid) result.outcome = outcome_after(args.slots, sample, result.token);
        __syncwarp();  // every lane has read what the first now writes
        if (threadIdx.x == 0) {
            args.sampled[row].outcome = kept ? result.outcome : DISCARDED;
            if (kept) args.lengths[slot] = sample.length + valid;
            *next = result.token;
        }
        kept = valid && result.outcome == CONTINUE && result.token == draft;
    }
}
