// Causal flash attention over the paged cache, with the instructions of sm_80.
//
// Grid: (query heads, work items).
// Block: warp w owns queries 16w .. 16w + 15 of the item, which it first norms and rotates. All warps
// copy the next block of keys and values while they attend to the current one.
#include "attention/warp_attention.cuh"

struct PrefillArgs {
    Layer layer;
    const PrefillWork* work;
};

constexpr int THREADS = PREFILL_TILE / 16 * 32;

extern "C" __global__ void __launch_bounds__(THREADS) attend_prefill(const __grid_constant__ PrefillArgs args) {
    const Layer& layer = args.layer;
    const PrefillWork work = args.work[blockIdx.y];
    take_turn();
    if (work.count == 0) return;

    const int head = blockIdx.x, kv_head = head / layer.group, first_row = warp_index() * 16, lane = lane_index();
    const int length = work.position + work.count;
    const int begin = layer.first_visible(work.position) / BLOCK_TOKENS, end = ceil_div(length, BLOCK_TOKENS);
    const auto tiles_of = [&](int page) { return tile_memory() + page % 2 * 2 * PAGE_BYTES; };
    const auto fetch = [&](int page) {
        copy_keys_and_values<BLOCK_TOKENS, THREADS>(shared_address(tiles_of(page)),
                                                    layer.pages(layer.blocks[work.table + page], kv_head), 0,
                                                    length - page * BLOCK_TOKENS, read_again());
        commit_copies();
    };
    u8* queries = tile_memory() + 4 * PAGE_BYTES;  // a swizzled tile
    for (int chunk = lane; chunk < 16 * HEAD_CHUNKS; chunk += 32) {
        const int row = first_row + chunk / HEAD_CHUNKS;
        const Half* query = layer.input(work.token + min(row, work.count - 1), kv_head, head % layer.group);
        copy_chunk(shared_address(queries) + tile_offset(row, chunk % HEAD_CHUNKS, PREFILL_TILE),
                   query + chunk % HEAD_CHUNKS * 8, 16);
    }
    commit_copies();
    fetch(begin);

    await_copies<1>();
    __syncwarp();
    turn_queries(layer, work, queries, first_row);
    __syncwarp();
    WarpAttention attention(queries, PREFILL_TILE, first_row);

    for (int page = begin; page < end; ++page) {
        await_copies<0>();
        __syncthreads();  // this block is in, and the one before is free
        if (page + 1 < end) fetch(page + 1);
        if (first_row >= work.count || page * BLOCK_TOKENS > work.position + first_row + 15) continue;
        attention.attend<BLOCK_TOKENS>(
            tiles_of(page), causal_mask(layer, work.position + first_row + lane / 4, page * BLOCK_TOKENS), layer.scale);
    }
    attention.softmax.write(attention.output, layer, work.token + first_row, work.count - first_row, head);
}
