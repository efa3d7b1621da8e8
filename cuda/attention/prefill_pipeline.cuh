// Causal flash attention over the paged cache on Hopper, scheduled as in FlashAttention-3 (Shah et
// al., 2024).
//
// Grid: a block per SM. A job is one head of ROWS queries of a work item. Jobs come longest first and
// are dealt to the blocks back and forth, which evens out their totals.
// Block: one warpgroup feeds queries, and tiles of KEYS keys and values, newest first. Two more
// own 64 queries each, which they first norm and rotate. The tensor cores are kept busy twice over: a
// warpgroup's softmax of one tile overlaps its product with the values of the tile before, and the
// warpgroups take turns to issue.
//
// A warpgroup's registers hold 256 dimensions of output. With heads of 512, the two therefore share
// their queries, and each takes half of the values' dimensions. With SPLIT_SCORES each takes half of the
// keys' too, and they add up their scores. That frees the keys' only stage sooner.
#pragma once
#include "attention/output.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

struct PrefillArgs {
    TmaDescriptor queries;
    Layer layer;
    const PrefillWork* work;
    int items;
};

constexpr int ROWS = JOB_ROWS, KEYS = TILE_KEYS;
constexpr bool SHARED_QUERIES = ROWS == 64;
constexpr int OUTPUT_DIM = SHARED_QUERIES ? STORED_DIM / 2 : STORED_DIM;  // of a warpgroup
constexpr int PAGES = KEYS / BLOCK_TOKENS;                                // to a tile
constexpr int MATH_WARPS = 8;
constexpr int FEEDERS = CODED ? 128 : 1;  // threads
// The copy engine's boxes start on slabs, and padded heads do not. The math warps read those themselves.
constexpr bool QUERIES_FED = HEAD_DIM == STORED_DIM;

// Stands in for the cache after a sequence's end and before its window, where it may hold NaN.
__device__ uint4 blank_slab[PAGE_SLAB_BYTES / 16];

template <int STAGES>
struct Barriers {
    Barrier full[STAGES], empty[STAGES];

    INLINE void init(int writers) {
        for (int i = 0; i < STAGES; ++i) full[i].init(writers), empty[i].init(MATH_WARPS);
    }
};

// One thread's end of a ring of tiles, each of TOKENS rows.
template <int TOKENS, int STAGES>
struct Channel {
    static constexpr int SLAB_BYTES = TOKENS * SLAB_ROW_BYTES, TILE_BYTES = TOKENS * STORED_DIM * 2;
    static constexpr int BYTES = STAGES * TILE_BYTES;

    Barriers<STAGES>& barriers;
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

using QueryChannel = Channel<ROWS, QUERY_STAGES>;
using CacheChannel = Channel<KEYS, CACHE_STAGES>;

struct Channels {
    QueryChannel queries;
    CacheChannel keys, values;
};

struct PrefillJob {
    PrefillWork work;
    int head, first_key;  // the first that any of the queries sees

    INLINE int length() const { return work.position + work.count; }
    INLINE int oldest_tile() const { return u32(first_key) / KEYS; }
    INLINE int newest_tile() const { return u32(length() - 1) / KEYS; }
};

// A block's jobs, in order.
struct Jobs {
    const PrefillArgs& args;
    int round = 0;

    // Leaves `job` as it is if there are no more.
    INLINE bool next(PrefillJob& job) {
        constexpr int PIECES = PREFILL_TILE / ROWS;
        const int heads = args.layer.kv_heads * args.layer.group;
        for (;;) {
            const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            const int piece = index / heads;
            ++round;
            if (piece >= args.items * PIECES) return false;
            PrefillWork work = args.work[piece / PIECES];
            if (work.count == 0) return false;
            if constexpr (PIECES > 1) work = tokens_of(work, (PIECES - 1 - piece % PIECES) * ROWS, ROWS);
            if (work.count <= 0) continue;
            job = {work, index % heads, args.layer.first_visible(work.position)};
            return true;
        }
    }
};

// One thread copies plain pages as a tile. `offset` picks a block's keys or its values.
INLINE void send_plain(CacheChannel& channel, const Layer& layer, const PrefillJob& job, int tile_index, int offset) {
    int present[PAGES];
    const u8* pages[PAGES];
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
        const int page = PAGES * tile_index + i;
        const bool before_window = (page + 1) * BLOCK_TOKENS <= job.first_key;
        present[i] = before_window ? 0 : min(max(job.length() - page * BLOCK_TOKENS, 0), BLOCK_TOKENS) * SLAB_ROW_BYTES;
        pages[i] = layer.pages(present[i] ? layer.blocks[job.work.table + page] : 0, job.head / layer.group) + offset;
    }
    channel.send([&](u32 tile, Barrier& full) {
        full.arrive_expecting(CacheChannel::TILE_BYTES);
#pragma unroll
        for (int piece = 0; piece < CacheChannel::TILE_BYTES / PAGE_SLAB_BYTES; ++piece) {
            const int bytes = present[piece % PAGES];
            const u32 target = tile + piece * PAGE_SLAB_BYTES;
            if (bytes) copy_bytes(target, pages[piece % PAGES] + piece / PAGES * PAGE_SLAB_BYTES, bytes, full);
            if (bytes < PAGE_SLAB_BYTES) copy_bytes(target + bytes, blank_slab, PAGE_SLAB_BYTES - bytes, full);
        }
    });
}

// A warpgroup decodes coded pages into a plain tile. A thread takes one token, or half of a wide one.
INLINE void send_coded(CacheChannel& channel, const Layer& layer, const PrefillJob& job, int tile_index, int offset) {
    constexpr int CHUNKS = stored_chunks(STORED_DIM) * KEYS / 128, BATCH = CHUNKS < 8 ? CHUNKS : 8;
    const int row = threadIdx.x % KEYS, first = KEYS < 128 ? threadIdx.x / KEYS * CHUNKS : 0;
    const int position = tile_index * KEYS + row;
    const CodedGroup<STORED_DIM>* group = nullptr;
    if (job.first_key <= position && position < job.length()) {
        const u8* page =
            layer.pages(layer.blocks[job.work.table + position / BLOCK_TOKENS], job.head / layer.group) + offset;
        group = reinterpret_cast<const CodedGroup<STORED_DIM>*>(page) + row % BLOCK_TOKENS / 16;
    }
    uint4 codes[BATCH] = {};
    const auto read_batch = [&](int done) {
#pragma unroll
        for (int chunk = 0; chunk < BATCH; ++chunk)
            if (group) codes[chunk] = group->codes[first + done + chunk][row % 16];
    };
    read_batch(0);
    const u32 range = group ? group->ranges[row % 16] : 0;
    channel.send([&](u32 tile, Barrier& full) {
#pragma unroll 1
        for (int done = 0; done < CHUNKS; done += BATCH) {
            if (done) read_batch(done);
            const u32 slabs = tile + (first + done) * FIELDS / 8 * CacheChannel::SLAB_BYTES;
#pragma unroll
            for (int chunk = 0; chunk < BATCH * FIELDS; ++chunk) {
                const auto decode = [&](u32 word) {
                    return decode_pair(word, chunk % FIELDS, low_twice(range), high_twice(range));
                };
                const uint4 words = codes[chunk / FIELDS];
                store_shared(slabs + tile_offset(row, chunk, KEYS),
                             {decode(words.x), decode(words.y), decode(words.z), decode(words.w)});
            }
        }
        publish_tiles();
        full.arrive();
    });
}

INLINE void feed(const PrefillArgs& args, const PrefillJob& job, Channels& to) {
    const Layer& layer = args.layer;
    const auto send = [&](CacheChannel& channel, int tile, int offset) {
        if constexpr (CODED) send_coded(channel, layer, job, tile, offset);
        else send_plain(channel, layer, job, tile, offset);
    };

    // In the order of use: a tile's values are needed together with the next tile's keys.
    if (threadIdx.x == 0)
        to.queries.send([&](u32 tile, Barrier& full) {
            if constexpr (!QUERIES_FED) return full.arrive();
            const int column = layer.places.query_column(job.head / layer.group, job.head % layer.group);
            full.arrive_expecting(QueryChannel::TILE_BYTES);
            copy_box(tile, args.queries, job.work.token, 0, column / SLAB_WIDTH, full, read_once());
        });
    send(to.keys, job.newest_tile(), 0);
    for (int tile = job.newest_tile(); tile >= job.oldest_tile(); --tile) {
        if (tile > job.oldest_tile()) send(to.keys, tile - 1, 0);
        send(to.values, tile, PAGE_BYTES);
    }
}

// Warpgroup g issues its products after waiting at named barrier 1 + g.
INLINE void await_turn(int warpgroup) { wait_at(1 + warpgroup, MATH_WARPS * 32); }
INLINE void yield_turn(int warpgroup) { pass(2 - warpgroup, MATH_WARPS * 32); }

INLINE void meet_math_warps() { wait_at(3, MATH_WARPS * 32); }

// `Softmax` is an OnlineSoftmax that is also told where each tile after the first ends, and when there are no more.
// `near_end` is called while the last product runs, when the scores' registers are free.
template <class Softmax, class NearEnd>
INLINE void attend(const Layer& layer, const PrefillJob job, Channels& from, int warp, NearEnd near_end) {
    const int warpgroup = warp / 4, first_row = (SHARED_QUERIES ? warp % 4 : warp) * 16;
    const int first_position = job.work.position + first_row, first_dim = SHARED_QUERIES ? warpgroup * OUTPUT_DIM : 0;
    float scores[KEYS / 2], output[OUTPUT_DIM / 2] = {};
    u32 weights[KEYS / 16][4];
    typename Softmax::Memory memory;
    Softmax softmax(memory, layer.scale);

    const auto start_scores = [&] {
        const int row = SHARED_QUERIES ? 0 : warpgroup * 64, slab = SPLIT_SCORES ? first_dim / SLAB_WIDTH : 0;
        const Operand q = Operand::at(from.queries.tile() + slab * QueryChannel::SLAB_BYTES + row * SLAB_ROW_BYTES),
                      k = Operand::at(from.keys.tile() + slab * CacheChannel::SLAB_BYTES);
        await_turn(warpgroup);
        begin_products();
#pragma unroll
        for (int d = 0; d < (SPLIT_SCORES ? OUTPUT_DIM : STORED_DIM) / 16; ++d)
            wgmma(scores, q + (d / 4 * QueryChannel::SLAB_BYTES + d % 4 * 32),
                  k + (d / 4 * CacheChannel::SLAB_BYTES + d % 4 * 32), d > 0);
        commit_products();
    };
    const auto start_output = [&] {
        constexpr int SLAB_BYTES = CacheChannel::SLAB_BYTES;
        const Operand v = Operand::at(from.values.tile() + first_dim / SLAB_WIDTH * SLAB_BYTES, SLAB_BYTES);
        from.values.receive();
        begin_products();
#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n) wgmma_down(output, weights[n], v + n * 16 * SLAB_ROW_BYTES);
        commit_products();
    };
    const auto weigh_scores = [&](int tile) {
        pin(scores);
        from.keys.release();
        if constexpr (SPLIT_SCORES) {
            u8* exchange = tile_memory() + QueryChannel::BYTES + 2 * CacheChannel::BYTES;
            sum_over_slices<MATH_WARPS, 2>(scores, reinterpret_cast<float4*>(exchange), threadIdx.x - 128,
                                           meet_math_warps);
        }
        if (needs_mask<KEYS>(layer, first_position, tile * KEYS))
            hide(scores, causal_mask(layer, first_position + lane_index() / 4, tile * KEYS));
        softmax.absorb(scores, layer.scale);
        pin(scores);
        // This wait's loop also keeps ptxas from hoisting the wait for the output above the softmax.
        if (tile > job.oldest_tile()) from.keys.receive();
    };
    const auto finish_output = [&] {
        await_products<0>();
        pin(output);
        from.values.release();
    };

    from.keys.receive();
    start_scores();
    yield_turn(warpgroup);
    await_products<0>();
    weigh_scores(job.newest_tile());
    as_operands(weights, scores);

    for (int tile = job.newest_tile() - 1; tile >= job.oldest_tile(); --tile) {
        start_scores();
        if (SHARED_QUERIES) yield_turn(warpgroup);  // both are done with the keys before either waits for values
        start_output();
        if (!SHARED_QUERIES) yield_turn(warpgroup);
        await_products<1>();
        softmax.next_tile((tile + 1) * KEYS);
        weigh_scores(tile);
        finish_output();
        as_operands(weights, scores);
        softmax.rescale(output);
        pin(output);
    }

    from.queries.release();
    start_output();
    near_end();
    finish_output();
    softmax.finish(output);
    write_rows(output, softmax, layer, tokens_of(job.work, first_row, 16), job.head, first_dim);
}

// A math warp's part in all of the block's jobs. A job's angles are twice as many bytes as its queries, so where the
// registers allow, they are read while the job before it ends.
template <class Softmax>
INLINE void attend_to_jobs(const PrefillArgs& args, Channels& from, int warp) {
    constexpr int OWN_ROWS = ROWS / MATH_WARPS;
    constexpr bool EARLY_ANGLES = STORED_DIM <= 128;
    const Layer& layer = args.layer;
    Jobs jobs = {args};
    PrefillJob job;
    QueryAngles<OWN_ROWS> angles;
    bool more = jobs.next(job);
    if (EARLY_ANGLES && more) angles.read(layer, job.work, warp * OWN_ROWS);
    while (more) {
        from.queries.receive();
        u8* queries = tile_memory() + from.queries.cursor.stage * QueryChannel::TILE_BYTES;
        turn_queries<ROWS, OWN_ROWS, QUERIES_FED>(layer, job.work, job.head, queries, warp * OWN_ROWS,
                                                  EARLY_ANGLES ? &angles : nullptr);
        publish_tiles();  // the warpgroup meets before its products, to await its turn
        if (SHARED_QUERIES) meet_math_warps();
        attend<Softmax>(layer, job, from, warp, [&] {
            more = jobs.next(job);
            if (EARLY_ANGLES) angles.read(layer, job.work, warp * OWN_ROWS);
        });
    }
}

constexpr int THREADS = 128 + MATH_WARPS * 32;

template <class Softmax>
INLINE void run_pipeline(const PrefillArgs& args) {
    __shared__ Barriers<QUERY_STAGES> query_barriers;
    __shared__ Barriers<CACHE_STAGES> key_barriers, value_barriers;
    if (threadIdx.x == 0) {
        query_barriers.init(1), key_barriers.init(FEEDERS), value_barriers.init(FEEDERS);
        publish_barriers();
    }
    __syncthreads();
    take_turn();

    const u32 tiles = shared_address(tile_memory());
    Channels channels = {{query_barriers, tiles},
                         {key_barriers, tiles + QueryChannel::BYTES},
                         {value_barriers, tiles + QueryChannel::BYTES + CacheChannel::BYTES}};
    const int warp = warp_index() - 4;
    if (warp < 0) {
        shrink_registers<CODED ? 72 : 40>();
        PrefillJob job;
        for (Jobs jobs = {args}; threadIdx.x < FEEDERS && jobs.next(job);) feed(args, job, channels);
    } else {
        grow_registers<CODED ? 216 : 232>();
        if (warp >= 4) yield_turn(1);  // warpgroup 0 goes first
        attend_to_jobs<Softmax>(args, channels, warp);
        if (warp < 4) await_turn(0);  // takes the last turn that was yielded
    }
}
