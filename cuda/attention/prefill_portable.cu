// Causal flash attention over the paged cache, with the instructions of sm_80.
//
// Grid: (query heads, work items × SLICES). A block takes ROWS queries of an item.
// Block: a warp owns WARP_ROWS of the queries, 16 or 32, in one slice of the head. The queries are first normed and
// rotated. All warps copy the next KEYS keys and values while they attend to the current ones.
#include "attention/tall_warp_attention.cuh"

struct PrefillArgs {
    Layer layer;
    const PrefillWork* work;
};

constexpr int WARPS = PREFILL_TILE / WARP_ROWS;
constexpr int ROW_WARPS = WARPS / SLICES;
constexpr int ROWS = ROW_WARPS * WARP_ROWS;
constexpr int KEYS = TILE_KEYS;
constexpr int TILE_BYTES = tile_bytes<SLICE_DIM>(KEYS);
static_assert(WARP_ROWS == 16 || (!CODED && SLICES == 1));

extern "C" __global__ void __launch_bounds__(WARPS * 32) attend_prefill(const __grid_constant__ PrefillArgs args) {
    const Layer& layer = args.layer;
    const PrefillWork work = tokens_of(args.work[blockIdx.y / SLICES], blockIdx.y % SLICES * ROWS, ROWS);
    take_turn();
    if (work.count <= 0) return;

    const int head = blockIdx.x, warp = warp_index(), slice = SLICES > 1 ? warp / ROW_WARPS : 0;
    const int first_row = (warp - slice * ROW_WARPS) * WARP_ROWS, first_position = work.position + first_row;
    const int length = work.position + work.count;
    const int begin = layer.first_visible(work.position) / KEYS, end = ceil_div(length, KEYS);
    const auto tiles_of = [&](int step) { return tile_memory() + (step % 2 * SLICES + slice) * 2 * TILE_BYTES; };
    const auto block_of = [&](int step) { return layer.blocks[work.table + min(step, end - 1) * KEYS / BLOCK_TOKENS]; };
    const auto fetch = [&](int step, int block) {
        copy_keys_and_values<KEYS, ROW_WARPS * 32>(shared_address(tiles_of(step)),
                                                   layer.pages(block, head / layer.group), slice,
                                                   step * KEYS % BLOCK_TOKENS, length - step * KEYS, read_again());
        commit_copies();
    };
    fetch(begin, block_of(begin));
    int next_block = block_of(begin + 1);

    u8* queries = tile_memory() + 4 * SLICES * TILE_BYTES;  // a swizzled tile
    turn_queries<ROWS, ROWS / WARPS, false>(layer, work, head, queries, warp * (ROWS / WARPS));
    __syncthreads();
#if WARP_ROWS == 32
    TallWarpAttention attention = {shared_address(queries), first_row};
#else
    WarpAttention<WARPS> attention(queries, ROWS, first_row, slice);
#endif

    for (int step = begin; step < end; ++step) {
        await_copies<0>();
        __syncthreads();  // these tiles are in, and the ones before are free
        if (step + 1 < end) fetch(step + 1, next_block);
        next_block = block_of(step + 2);
        const bool sees_nothing = first_row >= work.count || step * KEYS >= first_position + WARP_ROWS ||
                                  (step + 1) * KEYS <= layer.first_visible(first_position);
        if (SLICES == 1 && sees_nothing) continue;
        const bool masked = needs_mask<KEYS, WARP_ROWS>(layer, first_position, step * KEYS);
        const auto visible = [&](int strip) {
            return causal_mask(layer, first_position + 16 * strip + lane_index() / 4, step * KEYS);
        };
#if WARP_ROWS == 32
        attention.attend<KEYS>(tiles_of(step), visible, layer.scale, masked);
#else
        attention.attend<KEYS>(tiles_of(step), visible(0), layer.scale, masked);
#endif
    }

#if WARP_ROWS == 32
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
        write_rows(attention.output[strip], attention.softmax[strip], layer,
                   tokens_of(work, first_row + 16 * strip, 16), head, 0);
#else
    write_rows(attention.output, attention.softmax, layer, tokens_of(work, first_row, 16), head, slice * SLICE_DIM);
#endif
}
