// Causal flash attention over the paged cache, with the instructions of sm_80.
//
// Grid: (query heads, work items × SLICES). A block takes ROWS queries of an item.
// Block: a warp owns 16 of the queries, in one slice of the head. The queries are first normed and
// rotated. All warps copy the next KEYS keys and values while they attend to the current ones.
#include "attention/warp_attention.cuh"

struct PrefillArgs {
    Layer layer;
    const PrefillWork* work;
};

constexpr int WARPS = PREFILL_TILE / 16;
constexpr int ROW_WARPS = WARPS / SLICES;
constexpr int ROWS = ROW_WARPS * 16;
constexpr int KEYS = BLOCK_TOKENS / SLICES;
constexpr int TILE_BYTES = tile_bytes<SLICE_DIM>(KEYS);

extern "C" __global__ void __launch_bounds__(WARPS * 32) attend_prefill(const __grid_constant__ PrefillArgs args) {
    const Layer& layer = args.layer;
    const PrefillWork work = tokens_of(args.work[blockIdx.y / SLICES], blockIdx.y % SLICES * ROWS, ROWS);
    take_turn();
    if (work.count <= 0) return;

    const int head = blockIdx.x, warp = warp_index(), slice = SLICES > 1 ? warp / ROW_WARPS : 0;
    const int first_row = (warp - slice * ROW_WARPS) * 16, first_position = work.position + first_row;
    const int length = work.position + work.count;
    const int begin = layer.first_visible(work.position) / KEYS, end = ceil_div(length, KEYS);
    const auto tiles_of = [&](int step) { return tile_memory() + (step % 2 * SLICES + slice) * 2 * TILE_BYTES; };
    const auto fetch = [&](int step) {
        const u8* pages = layer.pages(layer.blocks[work.table + step / SLICES], head / layer.group);
        copy_keys_and_values<KEYS, ROW_WARPS * 32>(shared_address(tiles_of(step)), pages, slice, step % SLICES * KEYS,
                                                   length - step * KEYS, read_again());
        commit_copies();
    };
    fetch(begin);

    u8* queries = tile_memory() + 4 * SLICES * TILE_BYTES;  // a swizzled tile
    turn_queries<ROWS, ROWS / WARPS, false>(layer, work, head, queries, warp * (ROWS / WARPS));
    __syncthreads();
    WarpAttention<WARPS> attention(queries, ROWS, first_row, slice);

    for (int step = begin; step < end; ++step) {
        await_copies<0>();
        __syncthreads();  // these tiles are in, and the ones before are free
        if (step + 1 < end) fetch(step + 1);
        const bool sees_nothing = first_row >= work.count || step * KEYS > first_position + 15 ||
                                  (step + 1) * KEYS <= layer.first_visible(first_position);
        if (SLICES == 1 && sees_nothing) continue;
        const bool masked =
            (step + 1) * KEYS - 1 > first_position || step * KEYS < layer.first_visible(first_position + 15);
        attention.attend<KEYS>(tiles_of(step), causal_mask(layer, first_position + lane_index() / 4, step * KEYS),
                               layer.scale, masked);
    }
    write_rows(attention.output, attention.softmax, layer, tokens_of(work, first_row, 16), head, slice * SLICE_DIM);
}
