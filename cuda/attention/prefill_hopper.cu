// Causal flash attention over the paged cache on Hopper, scheduled as in FlashAttention-3 (Shah et
// al., 2024).
//
// Grid: a block per SM. A job is one head of one work item. Jobs come longest first and are dealt to
// the blocks back and forth, which evens out their totals.
// Block: one warpgroup feeds queries, and tiles of 128 keys and values, newest first. Two more
// own 64 queries each, which they first norm and rotate. The tensor cores are kept busy twice over: a
// warpgroup's softmax of one tile overlaps its product with the values of the tile before, and the
// warpgroups take turns to issue.
#include "attention/softmax.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

struct PrefillArgs {
    TensorMap queries;
    Layer layer;
    const PrefillWork* work;
    int items;
};

constexpr int KEYS = 2 * BLOCK_TOKENS;
constexpr int SLAB_BYTES = KEYS * SLAB_ROW_BYTES;
constexpr int TILE_BYTES = HEAD_SLABS * SLAB_BYTES;
constexpr int MATH_WARPS = 8;
constexpr int FEEDERS = CODED ? 128 : 1;  // threads
static_assert(KEYS == PREFILL_TILE, "queries, keys and values have tiles of one size");

// Stands in for the cache after a sequence's end, where it may hold NaN.
__device__ uint4 blank_slab[PAGE_SLAB_BYTES / 16];

struct Barriers {
    Barrier full[STAGES], empty[STAGES];

    INLINE void init(int writers) {
        for (int i = 0; i < STAGES; ++i) full[i].init(writers), empty[i].init(MATH_WARPS);
    }
};

// One thread's end of a ring of tiles.
struct Channel {
    Barriers& barriers;
    u32 tiles;
    RingCursor cursor;

    INLINE u32 tile() const { return tiles + cursor.stage * TILE_BYTES; }

    // `copy(tile, barrier)` sees to it that the tile is filled and the barrier's phase ends.
    template <class Copy>
    INLINE void send(Copy copy) {
        barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
        copy(tile(), barriers.full[cursor.stage]);
        cursor.advance(STAGES);
    }

    INLINE void receive() { barriers.full[cursor.stage].wait(cursor.parity); }

    INLINE void release() {
        if (lane_index() == 0) barriers.empty[cursor.stage].arrive();
        cursor.advance(STAGES);
    }
};

struct Channels {
    Channel queries, keys, values;
};

struct Job {
    PrefillWork work;
    int head, oldest_tile, newest_tile;
};

template <class Run>
INLINE void for_each_job(const PrefillArgs& args, Run run) {
    const int heads = args.layer.kv_heads * args.layer.group;
    for (int round = 0;; ++round) {
        const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index / heads >= args.items) return;
        const PrefillWork work = args.work[index / heads];
        if (work.count == 0) return;
        run(Job{work, index % heads, args.layer.first_visible(work.position) / KEYS,
                (work.position + work.count - 1) / KEYS});
    }
}

// One thread copies two plain pages as a tile. `offset` picks a block's keys or its values.
INLINE void send_plain(Channel& channel, const Layer& layer, const Job& job, int tile_index, int offset) {
    const int length = job.work.position + job.work.count;
    int present[2];
    const u8* pages[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int page = 2 * tile_index + i;
        present[i] = min(max(length - page * BLOCK_TOKENS, 0), BLOCK_TOKENS) * SLAB_ROW_BYTES;
        pages[i] = layer.pages(present[i] ? layer.blocks[job.work.table + page] : 0, job.head / layer.group) + offset;
    }
    channel.send([&](u32 tile, Barrier& full) {
        full.arrive_expecting(TILE_BYTES);
#pragma unroll
        for (int piece = 0; piece < 2 * HEAD_SLABS; ++piece) {
            const int bytes = present[piece % 2];
            const u32 target = tile + piece * PAGE_SLAB_BYTES;
            if (bytes) copy_bytes(target, pages[piece % 2] + piece / 2 * PAGE_SLAB_BYTES, bytes, full);
            if (bytes < PAGE_SLAB_BYTES) copy_bytes(target + bytes, blank_slab, PAGE_SLAB_BYTES - bytes, full);
        }
    });
}

// A warpgroup decodes two coded pages into a plain tile, a token to a thread.
INLINE void send_coded(Channel& channel, const Layer& layer, const Job& job, int tile_index, int offset) {
    const int row = threadIdx.x, position = tile_index * KEYS + row;
    uint4 codes[CODE_CHUNKS] = {};
    u32 range = 0;
    if (position < job.work.position + job.work.count) {
        const u8* page =
            layer.pages(layer.blocks[job.work.table + position / BLOCK_TOKENS], job.head / layer.group) + offset;
        const CodedGroup& group = reinterpret_cast<const CodedGroup*>(page)[row % BLOCK_TOKENS / 16];
#pragma unroll
        for (int chunk = 0; chunk < CODE_CHUNKS; ++chunk) codes[chunk] = group.codes[chunk][row % 16];
        range = group.ranges[row % 16];
    }
    channel.send([&](u32 tile, Barrier& full) {
#pragma unroll
        for (int chunk = 0; chunk < HEAD_CHUNKS; ++chunk) {
            const auto decode = [&](u32 word) {
                return decode_pair(word, chunk % FIELDS, low_twice(range), high_twice(range));
            };
            const uint4 words = codes[chunk / FIELDS];
            store_shared(tile + tile_offset(row, chunk, KEYS),
                         {decode(words.x), decode(words.y), decode(words.z), decode(words.w)});
        }
        publish_tiles();
        full.arrive();
    });
}

INLINE void feed(const PrefillArgs& args, const Job& job, Channels& to) {
    const Layer& layer = args.layer;
    const auto send = [&](Channel& channel, int tile, int offset) {
        if constexpr (CODED) send_coded(channel, layer, job, tile, offset);
        else send_plain(channel, layer, job, tile, offset);
    };

    // In the order of use: a tile's values are needed together with the next tile's keys.
    if (threadIdx.x == 0)
        to.queries.send([&](u32 tile, Barrier& full) {
            full.arrive_expecting(TILE_BYTES);
            copy_box(tile, args.queries, job.work.token, 0,
                     layer.column(job.head / layer.group, job.head % layer.group) / SLAB_WIDTH, full, read_once());
        });
    send(to.keys, job.newest_tile, 0);
    for (int tile = job.newest_tile; tile >= job.oldest_tile; --tile) {
        if (tile > job.oldest_tile) send(to.keys, tile - 1, 0);
        send(to.values, tile, PAGE_BYTES);
    }
}

// Warpgroup g issues its products after waiting at named barrier 1 + g.
INLINE void await_turn(int warpgroup) { wait_at(1 + warpgroup, MATH_WARPS * 32); }
INLINE void yield_turn(int warpgroup) { pass(2 - warpgroup, MATH_WARPS * 32); }

INLINE void attend(const Layer& layer, const Job& job, Channels& from, int warp) {
    const int warpgroup = warp / 4, first_position = job.work.position + warp * 16;
    float scores[KEYS / 2], output[HEAD_DIM / 2] = {};
    u32 weights[KEYS / 16][4];
    OnlineSoftmax softmax;

    const auto start_scores = [&] {
        const Operand q = Operand::at(from.queries.tile() + warpgroup * 64 * SLAB_ROW_BYTES),
                      k = Operand::at(from.keys.tile());
        await_turn(warpgroup);
        begin_products();
#pragma unroll
        for (int d = 0; d < HEAD_DIM / 16; ++d) {
            const int offset = d / 4 * SLAB_BYTES + d % 4 * 32;
            wgmma(scores, q + offset, k + offset, d > 0);
        }
        commit_products();
    };
    const auto start_output = [&] {
        const Operand v = Operand::at(from.values.tile(), SLAB_BYTES);
        from.values.receive();
        begin_products();
#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n) wgmma_down(output, weights[n], v + n * 16 * SLAB_ROW_BYTES);
        commit_products();
    };
    const auto weigh_scores = [&](int tile) {
        pin(scores);
        from.keys.release();
        if ((tile + 1) * KEYS - 1 > first_position || tile * KEYS < layer.first_visible(first_position + 15))
            hide(scores, causal_mask(layer, first_position + lane_index() / 4, tile * KEYS));
        softmax.absorb(scores, layer.scale);
        pin(scores);
        // This wait's loop also keeps ptxas from hoisting the wait for the output above the softmax.
        if (tile > job.oldest_tile) from.keys.receive();
    };
    const auto finish_output = [&] {
        await_products<0>();
        pin(output);
        from.values.release();
    };

    from.queries.receive();
    turn_queries(layer, job.work, tile_memory() + from.queries.cursor.stage * TILE_BYTES, warp * 16);
    publish_tiles();  // the warpgroup meets before its products, to await its turn
    from.keys.receive();
    start_scores();
    yield_turn(warpgroup);
    await_products<0>();
    weigh_scores(job.newest_tile);
    as_operands(weights, scores);

    for (int tile = job.newest_tile - 1; tile >= job.oldest_tile; --tile) {
        start_scores();
        start_output();
        yield_turn(warpgroup);
        await_products<1>();
        weigh_scores(tile);
        finish_output();
        as_operands(weights, scores);
        softmax.rescale(output);
        pin(output);
    }

    from.queries.release();
    start_output();
    finish_output();
    softmax.write(output, layer, job.work.token + warp * 16, job.work.count - warp * 16, job.head);
}

extern "C" __global__ void __launch_bounds__(128 + MATH_WARPS * 32, 1)
    attend_prefill(const __grid_constant__ PrefillArgs args) {
    __shared__ Barriers query_barriers, key_barriers, value_barriers;
    if (threadIdx.x == 0) {
        query_barriers.init(1), key_barriers.init(FEEDERS), value_barriers.init(FEEDERS);
        publish_barriers();
    }
    __syncthreads();
    take_turn();

    const u32 tiles = shared_address(tile_memory());
    Channels channels = {{query_barriers, tiles},
                         {key_barriers, tiles + STAGES * TILE_BYTES},
                         {value_barriers, tiles + 2 * STAGES * TILE_BYTES}};
    const int warp = warp_index() - 4;
    if (warp < 0) {
        shrink_registers<CODED ? 72 : 40>();
        if (threadIdx.x < FEEDERS) for_each_job(args, [&](const Job& job) { feed(args, job, channels); });
    } else {
        grow_registers<CODED ? 216 : 232>();
        if (warp >= 4) yield_turn(1);  // warpgroup 0 goes first
        for_each_job(args, [&](const Job& job) { attend(args.layer, job, channels, warp); });
        if (warp < 4) await_turn(0);  // takes the last turn that was yielded
    }
}
