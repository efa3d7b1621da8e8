// Norms and rotates keys, and writes them and the values to the cache: before prefill attention, or where
// nothing attends.
//
// Grid: (work items, groups of TOKENS_PER_BLOCK tokens in the item).
// Block: HEAD_LANES lanes to a token's key and value in one head, going through all of those.
#include "attention/heads.cuh"

struct PreparePrefillArgs {
    Layer layer;
    const PrefillWork* work;
};

struct PrepareDecodeArgs {
    Layer layer;
    const DecodeWork* work;
};

constexpr int THREADS = 256;
constexpr int TOKENS_PER_BLOCK = 4;

INLINE void write_cells(const Layer& layer, const PrefillWork work) {
    take_turn();

    const int first_row = blockIdx.y * TOKENS_PER_BLOCK;
    const int heads = min(TOKENS_PER_BLOCK, work.count - first_row) * layer.kv_heads;
    for (int first = warp_index() * 32 / HEAD_LANES; first < heads; first += THREADS / HEAD_LANES) {
        const int own = first + lane_index() / HEAD_LANES, head = min(own, heads - 1);
        const int kv_head = head % layer.kv_heads, row = first_row + head / layer.kv_heads;
        const int position = work.position + row;
        u8* pages = layer.pages(layer.blocks[work.table + position / BLOCK_TOKENS], kv_head);
        const int token = work.token + row;
        RawPart raw[2];
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            const Kind kind = Kind(KEY + which);
            const LaneChunks chunks = LaneChunks::read(kind, layer.input(token, kind, kv_head));
            raw[which] = RawPart::read(kind, chunks, angles_of(layer, token));
        }
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            const Kind kind = Kind(KEY + which);
            const StoredPart part = encode(raw[which].turned(layer, kind, HeadNorm(layer, kind), position));
            if (own >= heads) continue;
            for_own_chunks(part, [&](int chunk, uint4 words) {
                store_chunk<STORED_DIM>(pages + which * PAGE_BYTES, BLOCK_TOKENS, position % BLOCK_TOKENS, chunk, words,
                                        part.range);
            });
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    prepare_prefill(const __grid_constant__ PreparePrefillArgs args) {
    write_cells(args.layer, args.work[blockIdx.x]);
}

// A sequence's first item writes all its tokens.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    prepare_decode(const __grid_constant__ PrepareDecodeArgs args) {
    const DecodeWork work = args.work[blockIdx.x];
    write_cells(args.layer, {work.token, work.position, work.table, work.splits && work.split == 0 ? work.count : 0});
}
