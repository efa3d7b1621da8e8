// Before prefill attention: norms and rotates queries in place, and writes keys and values to the cache.
//
// Grid: (work items, groups of TOKENS_PER_BLOCK tokens in the item).
// Block: HEAD_LANES lanes to a head, going through every head of those tokens.
#include "attention/heads.cuh"

struct PrepareArgs {
    Layer layer;
    const PrefillWork* work;
};

constexpr int THREADS = 256;
constexpr int TOKENS_PER_BLOCK = 2;

extern "C" __global__ void __launch_bounds__(THREADS) prepare_prefill(const __grid_constant__ PrepareArgs args) {
    const Layer& layer = args.layer;
    const PrefillWork work = args.work[blockIdx.x];
    take_turn();

    const int first_row = blockIdx.y * TOKENS_PER_BLOCK, members = layer.group + 2;
    const int heads = min(TOKENS_PER_BLOCK, work.count - first_row) * layer.kv_heads * members;
    for (int first = warp_index() * 32 / HEAD_LANES; first < heads; first += THREADS / HEAD_LANES) {
        const int own = first + lane_index() / HEAD_LANES, head = min(own, heads - 1);
        const int member = head % members, kv_head = head / members % layer.kv_heads;
        const int row = first_row + head / members / layer.kv_heads, position = work.position + row;
        const int block = layer.blocks[work.table + position / BLOCK_TOKENS];
        const StoredPart part = prepare_head(layer, work.token + row, kv_head, member);
        if (own >= heads) continue;

        if (member < layer.group)
            store_plain(reinterpret_cast<u8*>(layer.input(work.token + row, kv_head, member)), 1, 0, part);
        else
            store_token(layer.pages(block, kv_head) + (member - layer.group) * PAGE_BYTES, BLOCK_TOKENS,
                        position % BLOCK_TOKENS, part);
    }
}
