// Attention of several decoding sequences over a run of blocks that they all have. The run is read once, and
// its products fill the tensor cores. Each query gets a record, which decode.cu merges with the rest.
//
// Grid: (KV heads, a wave). A block strides over the work items. An item's rows are the KV head's queries,
// for token after token of sequence after sequence.
// Block: a warp owns 16 of the rows, in one slice of the head. All warps fill a ring of keys and values.
#include "attention/partials.cuh"
#include "attention/warp_attention.cuh"

struct SharedArgs {
    Layer layer;
    const SharedWork* work;
    const int* members;
    const SharedPrefix* prefixes;
    const DecodeWork* decode_work;
    float* records;  // [records][heads][record_floats(STORED_DIM)]
    int items;
    int query_tokens;
};

constexpr int WARPS = 8;
constexpr int ROW_WARPS = WARPS / SLICES;
constexpr int ROWS = ROW_WARPS * 16;
constexpr int KEYS = BLOCK_TOKENS / SLICES;
constexpr int TILE_BYTES = tile_bytes<SLICE_DIM>(KEYS);

// A row of an item. One that does not exist stands for one that does, so that its numbers are finite.
struct Query {
    int token, position, member, record;
    bool exists;

    INLINE static Query at(const SharedArgs& args, const SharedWork& work, int row) {
        const int group = args.layer.group, sequence = row / group / args.query_tokens;
        const int item = args.members[work.first_member + min(sequence, work.members - 1)];
        const DecodeWork own = args.decode_work[item];
        const int wanted = row / group % args.query_tokens, offset = min(wanted, own.count - 1);
        return {own.token + offset, own.position + offset, row % group,
                args.prefixes[item].first_record + work.share * own.count + offset,
                sequence < work.members && wanted < own.count};
    }
};

// Each warp norms and rotates its part of the rows, into a swizzled tile.
INLINE void gather_queries(const SharedArgs& args, const SharedWork& work, int kv_head, u8* tile) {
    constexpr int OWN_ROWS = ROWS / WARPS, ROWS_AT_ONCE = 32 / HEAD_LANES, ROUNDS = OWN_ROWS / ROWS_AT_ONCE;
    const Layer& layer = args.layer;
    const HeadNorm norm(layer, QUERY);
    const int first_row = warp_index() * OWN_ROWS + lane_index() / HEAD_LANES;
    RawPart raw[ROUNDS];
    int positions[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const Query query = Query::at(args, work, first_row + round * ROWS_AT_ONCE);
        const LaneChunks chunks = LaneChunks::read(QUERY, layer.input(query.token, QUERY, kv_head, query.member));
        raw[round] = RawPart::read(QUERY, chunks, angles_of(layer, query.token));
        positions[round] = query.position;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
        store_plain(tile, ROWS, first_row + round * ROWS_AT_ONCE,
                    as_operands(raw[round].turned(layer, QUERY, norm, positions[round])));
}

INLINE void attend(const SharedArgs& args, const SharedWork& work) {
    const Layer& layer = args.layer;
    const int kv_head = blockIdx.x, warp = warp_index(), slice = SLICES > 1 ? warp / ROW_WARPS : 0;
    const int first_row = (warp - slice * ROW_WARPS) * 16;
    const int begin = work.first_block * SLICES, end = work.end_block * SLICES;

    const auto tiles_of = [&](u32 step) { return tile_memory() + (step % STAGES * SLICES + slice) * 2 * TILE_BYTES; };
    const auto block_of = [&](int step) { return step < end ? layer.blocks[work.table + u32(step) / SLICES] : 0; };
    const auto fetch = [&](int step, int block) {
        if (step < end)
            copy_keys_and_values<KEYS, ROW_WARPS * 32>(shared_address(tiles_of(step)), layer.pages(block, kv_head),
                                                       slice, u32(step) % SLICES * KEYS, KEYS, read_again());
        commit_copies();
    };
    int blocks[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i) blocks[i] = block_of(begin + i);
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) fetch(begin + i, blocks[i]);

    u8* queries = tile_memory() + STAGES * SLICES * 2 * TILE_BYTES;
    gather_queries(args, work, kv_head, queries);
    __syncthreads();
    WarpAttention<WARPS> attention(queries, ROWS, first_row, slice);

    const bool has_rows = first_row < work.members * args.query_tokens * layer.group;
    for (int step = begin, next_block = blocks[STAGES - 1]; step < end; ++step) {
        await_copies<STAGES - 2>();
        __syncthreads();  // these tiles are in, and the ones before are free
        fetch(step + STAGES - 1, next_block);
        next_block = block_of(step + STAGES);
        if (SLICES > 1 || has_rows) attention.attend<KEYS>(tiles_of(step), {{0, 0}, {KEYS, KEYS}}, layer.scale);
    }

    const auto for_record = [&](int row, auto write) {
        const Query query = Query::at(args, work, first_row + row);
        const i64 index = (i64(query.record) * layer.kv_heads + kv_head) * layer.group + query.member;
        if (query.exists) write(args.records + index * record_floats(STORED_DIM));
    };
    write_partials<STORED_DIM>(attention.output, attention.softmax, layer.scale, slice * SLICE_DIM, for_record);
    __syncthreads();  // the next item overwrites the tiles
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) attend_shared(const __grid_constant__ SharedArgs args) {
    take_turn();
    for (int item = blockIdx.y; item < args.items && args.work[item].members; item += gridDim.y)
        attend(args, SharedWork(args.work[item]));
}
