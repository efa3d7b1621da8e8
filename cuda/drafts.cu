// What drafters need besides a model's own kernels. Drafts live in a slot's history, after its length.
#include "common/layouts.cuh"
#include "common/rows.cuh"

// The slots of a step's rows, after `commit`.
struct Sequences {
    const Row* rows;
    const int* lengths;
    const Settings* settings;
    int* history;
    int history_stride;

    // How many drafts the row's sequence can use: none before it samples, and none for its last token, which nothing
    // follows.
    INLINE int room(const Row& row) const {
        if (row.samples == 0 || row.slot == PADDING) return 0;
        return settings[row.slot].max_length - 1 - lengths[row.slot];
    }
};

struct LookUpArgs {
    Sequences sequences;
    int count;
    int longest_match;
};

// Drafts what followed the longest earlier occurrence of the history's end, the latest among equals.
// A block owns a row, and a thread tries every blockDim.x-th place at which an occurrence could end.
extern "C" __global__ void look_up(const __grid_constant__ LookUpArgs args) {
    take_turn();
    const Row row = args.sequences.rows[blockIdx.x];
    const int count = min(args.count, args.sequences.room(row));
    if (count <= 0) return;
    int* history = args.sequences.history + i64(row.slot) * args.sequences.history_stride;
    const int length = args.sequences.lengths[row.slot], newest = history[length - 1];

    u64 best = length - 1;  // the match's length, above the position that follows it
#pragma unroll 4
    for (int end = 1 + threadIdx.x; end < length; end += blockDim.x) {
        if (history[end - 1] != newest) continue;
        int match = 1;
        while (match < min(args.longest_match, end) && history[end - 1 - match] == history[length - 1 - match]) ++match;
        best = max(best, u64(match) << 32 | end);
    }
    const int start = int(max_over_block(best));
    if (threadIdx.x < count) history[length + threadIdx.x] = history[start + threadIdx.x % (length - start)];
}

// The plan of a drafter's pass. A warp owns a row, and its `most_splits` work items.
struct Pass {
    Token* tokens;
    Sample* samples;
    DecodeWork* decode_work;
    int most_splits;
    int min_blocks;

    // The row has `places` tokens of the pass: `count` from `position` on, and then padding.
    INLINE void plan_tokens(const Row& row, int places, int position, int count) const {
        const int first = blockIdx.x * places, own = position + threadIdx.x;
        if (threadIdx.x < places)
            tokens[first + threadIdx.x] =
                threadIdx.x < count ? Token{row.slot, own, max(row.rope_length, own + 1)} : Token{PADDING, 0, 1};
        const int splits = count ? min(most_splits, ceil_div(ceil_div(position + count, BLOCK_TOKENS), min_blocks)) : 0;
        for (int split = threadIdx.x; split < most_splits; split += 32)
            decode_work[blockIdx.x * most_splits + split] =
                split < splits ? DecodeWork{first, position, row.table, split, splits, count} : DecodeWork{};
    }
};

struct PlanPassArgs {
    Sequences sequences;
    Pass pass;
    const Token* step_tokens;
    int index;
    int shift;
};

// Plans the pass that gives each row its `index`-th draft.
extern "C" __global__ void plan_pass(const __grid_constant__ PlanPassArgs args) {
    const int number = blockIdx.x;
    const Row row = args.sequences.rows[number];
    bool wanted = args.index < args.sequences.room(row);
    const int length = wanted ? args.sequences.lengths[row.slot] + args.index : 0;
    const int position = length - 1 - args.shift;
    int token = number;
    if (wanted && args.index < args.shift) {  // the step itself has computed that position
        token = row.token + position - args.step_tokens[row.token].position;
        wanted = token >= row.token;
    }
    args.pass.plan_tokens(row, 1, position, wanted);
    if (threadIdx.x == 0)
        args.pass.samples[number] = wanted ? Sample{token, row.slot, length, 0} : Sample{0, PADDING, 0, 0};
}

struct PlanBlockArgs {
    Sequences sequences;
    Pass pass;
    int count;
    int block_tokens;
    int mask_id;
};

// Plans the pass that gives each row `count` drafts, from the last tokens of a block: its newest, and then masks.
extern "C" __global__ void plan_block(const __grid_constant__ PlanBlockArgs args) {
    const int number = blockIdx.x, index = threadIdx.x, skipped = args.block_tokens - args.count;
    const Row row = args.sequences.rows[number];
    const int drafts = min(args.count, args.sequences.room(row));
    const int length = drafts > 0 ? args.sequences.lengths[row.slot] : 0, tokens = drafts > 0 ? skipped + drafts : 0;
    args.pass.plan_tokens(row, args.block_tokens, length - 1, tokens);
    if (index + 1 < tokens)
        args.sequences.history[i64(row.slot) * args.sequences.history_stride + length + index] = args.mask_id;
    if (index < args.count)
        args.pass.samples[index * gridDim.x + number] =
            index < drafts ? Sample{number * args.block_tokens + skipped + index, row.slot, length + index, 0}
                           : Sample{0, PADDING, 0, 0};
}

struct EmbedPreviousArgs {
    const Sample* samples;
    const int* history;
    const Half* table;
    Half* out;
    int history_stride;
    int width;
};

// Looks up the id before each sample's position. A block owns a sample.
extern "C" __global__ void embed_previous(const __grid_constant__ EmbedPreviousArgs args) {
    take_turn();
    const Sample sample = args.samples[blockIdx.x];
    if (sample.slot == PADDING) return;
    const i64 id = args.history[i64(sample.slot) * args.history_stride + sample.length - 1];
    for_each_chunk(args.width, [&](int column) {
        store(args.out + i64(blockIdx.x) * args.width + column, load<8>(args.table + id * args.width + column));
    });
}

struct AddLogitsArgs {
    const float* terms;
    float* out;
    int width;
    int out_stride;
};

// Grid: (slices of the ids, rows).
extern "C" __global__ void add_logits(const __grid_constant__ AddLogitsArgs args) {
    take_turn();
    for (int id = blockIdx.x * blockDim.x + threadIdx.x; id < args.width; id += gridDim.x * blockDim.x)
        args.out[i64(blockIdx.y) * args.out_stride + id] += args.terms[i64(blockIdx.y) * args.width + id];
}

struct PlaceArgs {
    const Half* x;
    Half* out;
    RowNorm norm;
    int normed;
    int width;
    int out_width;
    int first_column;
};

// Copies rows, normed or not, into some of the columns of wider ones. A block owns a row.
extern "C" __global__ void place(const __grid_constant__ PlaceArgs args) {
    take_turn();
    const Half* row = args.x + i64(blockIdx.x) * args.width;
    Half* out = args.out + i64(blockIdx.x) * args.out_width + args.first_column;
    if (args.normed)
        HeldNorm(args.norm, args.width).apply({row, args.width}, [&](int column, const float (&y)[8]) {
            store(out + column, pack(y));
        });
    else for_each_chunk(args.width, [&](int column) { store(out + column, load<8>(row + column)); });
}

struct MapLogitsArgs {
    const float* logits;
    const float* sources;
    float* out;
    int vocab;
    int stride;
    int out_stride;
};

// out[row, id] = logits[row, sources[id]], or -inf where that is negative. Grid: (slices of the ids, rows).
extern "C" __global__ void map_logits(const __grid_constant__ MapLogitsArgs args) {
    take_turn();
    for (int id = blockIdx.x * blockDim.x + threadIdx.x; id < args.vocab; id += gridDim.x * blockDim.x) {
        const int source = int(args.sources[id]);
        args.out[i64(blockIdx.y) * args.out_stride + id] =
            source < 0 ? -INF : args.logits[i64(blockIdx.y) * args.stride + source];
    }
}

struct WriteDraftsArgs {
    const Sample* samples;
    const SampledToken* sampled;
    int* history;
    int history_stride;
    int rows;
};

// A thread owns a row.
extern "C" __global__ void write_drafts(const __grid_constant__ WriteDraftsArgs args) {
    take_turn();
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= args.rows) return;
    const Sample sample = args.samples[row];
    if (sample.slot == PADDING) return;
    args.history[i64(sample.slot) * args.history_stride + sample.length] = args.sampled[row].token;
}
