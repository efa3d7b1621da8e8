// A step's first kernel. The host plans a step before it has read the last, so it knows only an upper
// bound of where a decoding row starts. The slots' lengths, which `commit` keeps, say exactly.
#include "common/layouts.cuh"

struct PositionsArgs {
    const Row* rows;
    const int* lengths;
    const Settings* settings;
    Sample* samples;
    Token* tokens;            // null without a model
    DecodeWork* decode_work;  // likewise
};

// A block owns a row, and its threads stride over the row's tokens, samples and work items.
extern "C" __global__ void derive_positions(const __grid_constant__ PositionsArgs args) {
    const Row row = args.rows[blockIdx.x];
    if (row.count == 0 && row.samples == 0) return;
    const bool padding = row.slot == PADDING;
    const int position = row.follows ? args.lengths[row.slot] - 1 : row.position;
    const int logprob_entries = padding ? 0 : 1 + args.settings[row.slot].logprobs;

    for (int i = threadIdx.x; i < row.samples; i += blockDim.x) {
        const int offset = row.count - row.samples + i, logprobs_at = row.logprobs_at + i * logprob_entries;
        args.samples[row.sample + i] = padding
                                           ? Sample{0, PADDING, 0, 0}
                                           : Sample{row.token + offset, row.slot, position + offset + 1, logprobs_at};
    }
    if (!args.tokens) return;
    for (int i = threadIdx.x; i < row.count; i += blockDim.x)
        args.tokens[row.token + i] =
            padding ? Token{PADDING, 0, 1} : Token{row.slot, position + i, max(row.rope_length, position + i + 1)};
    for (int i = threadIdx.x; i < row.items; i += blockDim.x) args.decode_work[row.first_item + i].position = position;
}
