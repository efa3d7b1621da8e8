// Batch-invariant prefill attention with the instructions of sm_80, in the order of segments.cuh.
//
// Grid: (query heads, work items × SLICES). A block takes ROWS queries of an item.
// Block: a warp owns 16 of the queries, in one slice of the head. While they attend to a tile of keys and values, all
// warps copy the next older one.
#include "attention/invariant/segments.cuh"
#include "attention/warp_attention.cuh"

struct PrefillArgs {
    Layer layer;
    const PrefillWork* work;
};

constexpr int WARPS = PREFILL_TILE / 16, SLICE_WARPS = WARPS / SLICES, ROWS = PREFILL_TILE / SLICES;
constexpr int PAIR_BYTES = 2 * tile_bytes<SLICE_DIM>(TILE_KEYS);  // a slice of a tile's keys and values

extern "C" __global__ void __launch_bounds__(WARPS * 32) attend_prefill(const __grid_constant__ PrefillArgs args) {
    const Layer& layer = args.layer;
    const PrefillWork piece = tokens_of(args.work[blockIdx.y / SLICES], blockIdx.y % SLICES * ROWS, ROWS);
    take_turn();
    if (piece.count <= 0) return;

    const int head = blockIdx.x, slice = warp_index() / SLICE_WARPS, first_row = warp_index() % SLICE_WARPS * 16;
    const PrefillWork own = tokens_of(piece, first_row, 16);
    const int length = piece.position + piece.count, first_key = layer.first_visible(piece.position);
    const auto pair_at = [&](int key) { return tile_memory() + (key / TILE_KEYS % 2 * SLICES + slice) * PAIR_BYTES; };
    const auto fetch = [&](int key) {
        const int block = layer.blocks[piece.table + key / BLOCK_TOKENS];
        copy_keys_and_values<TILE_KEYS, SLICE_WARPS * 32>(shared_address(pair_at(key)),
                                                          layer.pages(block, head / layer.group), slice,
                                                          key % BLOCK_TOKENS, length - key, read_again());
        commit_copies();
    };
    int key = (length - 1) / TILE_KEYS * TILE_KEYS;  // a tile's first
    fetch(key);

    u8* queries = tile_memory() + 2 * SLICES * PAIR_BYTES;
    turn_queries<ROWS, ROWS / WARPS, false>(layer, piece, head, queries, warp_index() * (ROWS / WARPS));
    __syncthreads();
    WarpAttention<WARPS> attention(queries, ROWS, first_row, slice);
    Local<Attended<SLICE_DIM / 2>> memory;
    NewerSegments<SLICE_DIM / 2> newer = {memory, layer.scale};

    for (;; key -= TILE_KEYS) {
        await_copies<0>();
        __syncthreads();  // this tile is in, and the one before is free
        if (key > first_key) fetch(key - TILE_KEYS);
        const bool seen =
            own.count > 0 && key < own.position + 16 && key + TILE_KEYS > layer.first_visible(own.position);
        if (seen || SLICES > 1)
            attention.attend<TILE_KEYS>(pair_at(key), causal_mask(layer, own.position + lane_index() / 4, key),
                                        layer.scale);
        if (key <= first_key) break;
        if (starts_segment(key)) newer.take(attention.output, attention.softmax);
    }
    newer.add_to(attention.output, attention.softmax);
    write_rows(attention.output, attention.softmax, layer, own, head, slice * SLICE_DIM);
}
