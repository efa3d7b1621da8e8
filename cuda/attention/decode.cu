// Attention for sequences that have up to MAX_TOKENS new tokens: out = softmax(q Kᵀ × scale) V, with
// the new tokens' norms, RoPE and cache write. The cost is reading the cache. With BIDIRECTIONAL,
// a new token sees the later ones too.
//
// Grid: (KV heads × ROW_TILES, work items × pieces). An item is an even share of the keys that a sequence sees.
// The host sizes items for the layer with the most KV heads. Another may cut each into pieces, which then count as
// items. The rows of a product are a KV head's queries, token after token, and a tile is 16 or 32 of them.
// Tiles run side by side, so all but one find the cache in L2.
//
// Block: each step takes STEP_KEYS keys. A warp owns 16 of them, in one slice of the head, and brings
// them through a ring of its own. With a single slice, warps meet only at the start and the end.
//
// Warps merge through shared memory. A sequence's items merge through `partials`: the last to arrive
// adds them all up in order, so the result does not depend on which one that is.
//
// With SHARING, shared.cu has attended to a sequence's first blocks, and its first item merges those records.
#include "attention/partials.cuh"
#include "attention/warp_attention.cuh"

struct DecodeArgs {
    Layer layer;
    const DecodeWork* work;
    float* partials;  // [items][KV heads][MAX_TOKENS × group][RECORD_FLOATS]
    int* arrivals;    // [items][KV heads][ROW_TILES], zero between kernels
    const SharedPrefix* prefixes;
    const float* shared_records;
    int pieces;
};

constexpr int WARPS = 4;
constexpr int KEYS = 16;
constexpr int TILE_ROWS = 16 * PRODUCTS;  // a warp multiplies its keys by 16 rows at a time
constexpr int KEY_WARPS = WARPS / SLICES;
constexpr int STEP_KEYS = KEY_WARPS * KEYS;
constexpr int TILE_BYTES = tile_bytes<SLICE_DIM>(KEYS);
constexpr int RING_BYTES = STAGES * 2 * TILE_BYTES;
constexpr int RECORD_FLOATS = record_floats(STORED_DIM);
static_assert(PRODUCTS == 1 || SLICES == 1, "slices exchange their scores through the queries' memory");
static_assert(MAX_TOKENS <= BLOCK_TOKENS, "new tokens lie in at most two blocks");
static_assert(TILE_ROWS * record_floats(SLICE_DIM) * 4 <= RING_BYTES, "a warp's partials take its ring's place");

// A block's share of the step.
struct DecodeJob {
    DecodeWork work;
    int kv_head, group;
    int first_row, rows;

    // A row's token among the sequence's new ones, and its query among the KV head's.
    INLINE int token(int row) const { return MAX_TOKENS > 1 ? (first_row + row) / group : 0; }
    INLINE int member(int row) const { return first_row + row - token(row) * group; }
};

// The new tokens, normed and rotated. They follow the rings in shared memory.
struct NewTokens {
    u8 queries[TILE_ROWS * STORED_DIM * 2];  // a swizzled tile
    Cell cells[MAX_TOKENS][2];               // keys and values
};

// One of the heads that a block prepares: first its rows, then each new token's key and value.
struct NewHead {
    Kind kind;
    int token;
    const Half* input;
    const float4* angles;
    HeadNorm norm;

    INLINE static NewHead at(const Layer& layer, const DecodeJob& job, int index) {
        const int cell = index - job.rows;
        const Kind kind = cell < 0 ? QUERY : Kind(KEY + (cell & 1));
        const int token = MAX_TOKENS == 1 ? 0 : cell < 0 ? job.token(index) : cell / 2, row = job.work.token + token;
        return {
            kind, token, layer.input(row, kind, job.kv_head, job.member(index)), angles_of(layer, row), {layer, kind}};
    }
};

// Waits for the projection. The addresses and weights of the first heads are made ready before that.
INLINE void prepare_tokens(const Layer& layer, const DecodeJob& job, bool with_cells, NewTokens& prepared) {
    const int heads = job.rows + (with_cells ? 2 * job.work.count : 0);
    int first = warp_index() * 32 / HEAD_LANES, own = threadIdx.x / HEAD_LANES;
    NewHead head = NewHead::at(layer, job, min(own, heads - 1));
    for (int i = threadIdx.x; i < sizeof prepared.queries / 16; i += WARPS * 32)
        reinterpret_cast<uint4*>(prepared.queries)[i] = {};
    __syncthreads();

    wait_for_inputs();
    while (first < heads) {
        const HeadPart part = RawPart::read(head.kind, LaneChunks::read(head.kind, head.input), head.angles)
                                  .turned(layer, head.kind, head.norm, job.work.position + head.token);
        const StoredPart stored = encode(part);
        if (own < job.rows) store_plain(prepared.queries, TILE_ROWS, own, as_operands(part));
        else if (own < heads) prepared.cells[head.token][head.kind - KEY].store(stored);
        first += WARPS * 32 / HEAD_LANES, own += WARPS * 32 / HEAD_LANES;
        if (first >= heads) break;
        head = NewHead::at(layer, job, min(own, heads - 1));
    }
    __syncthreads();
}

// A warp puts its slice of a new key and value in the tiles that it copied without them, and in the
// cache if `pages` is given. A lane moves one chunk.
INLINE void append_token(const Cell (&cells)[2], int slice, int position, u8* tiles, u8* pages) {
    constexpr int CHUNKS = stored_chunks(SLICE_DIM);
    const int which = lane_index() / CHUNKS, chunk = lane_index() % CHUNKS;
    if (which >= 2) return;
    const uint4 words = cells[which].chunks[slice * CHUNKS + chunk];
    const u32 range = CODED ? cells[which].range : 0;
    store_chunk<SLICE_DIM>(tiles + which * TILE_BYTES, KEYS, position % KEYS, chunk, words, range);
    if (pages)
        store_chunk<STORED_DIM>(pages + which * PAGE_BYTES, BLOCK_TOKENS, position % BLOCK_TOKENS,
                                slice * CHUNKS + chunk, words, range);
}

// Writes a thread's dimensions of the output, once every share has been merged.
template <int VECTORS, int STRIDE>
INLINE void finish(const Partial<VECTORS, STRIDE>& sum, const Layer& layer, int token, int kv_head, int member,
                   int first) {
    const auto& [output, peak, mass] = sum;
    const int head = kv_head * layer.group + member;
    const auto exists = [&](int i) { return !is_padding((first + i * STRIDE) / 8); };
    Packed<4> gates[VECTORS];
#pragma unroll
    for (int i = 0; GATED && i < VECTORS; ++i)
        if (exists(i)) gates[i] = load<4>(layer.gate(token, kv_head, member) + first + i * STRIDE);
    const float inverse = __fdividef(1.0f, layer.sinks ? mass + exp2_fast(layer.sink(head) - peak) : mass);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        Packed<4> y =
            pack({output[i].x * inverse, output[i].y * inverse, output[i].z * inverse, output[i].w * inverse});
        if constexpr (GATED) y = gated(y, gates[i]);
        if (exists(i)) store(layer.output(token, head) + first + i * STRIDE, y);
    }
}

// Adds `count` records to `sum`, in order. BATCH of them are read together, so that their latencies overlap.
template <int BATCH, class Part, class RecordOf>
INLINE void merge_records(Part& sum, int count, int first, RecordOf record_of) {
#pragma unroll 1
    for (int base = 0; base < count; base += BATCH) {
        Part parts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (base + i < count) parts[i] = Part::template read<STORED_DIM>(record_of(base + i), first);
        sum.merge(parts);
    }
}

INLINE void merge_and_write(const DecodeArgs& args, const DecodeJob& job, const u8* rings) {
    // A thread takes more of a row where rows are many or wide, since each pass over them waits for memory.
    constexpr int VECTORS = MAX_TOKENS > 1 ? SLICE_DIM / 32 : SLICES, BATCH = VECTORS > 2 ? 4 : 8;
    using Part = Partial<VECTORS, SLICE_DIM / VECTORS>;
    constexpr int SLICE_THREADS = SLICE_DIM / VECTORS / 4, ROW_THREADS = SLICES * SLICE_THREADS;
    constexpr int ROWS_AT_ONCE = WARPS * 32 / ROW_THREADS;
    const Layer& layer = args.layer;
    const int item = blockIdx.y, first_item = item - job.work.split, splits = job.work.splits;
    const int own_row = threadIdx.x / ROW_THREADS, slice = threadIdx.x % ROW_THREADS / SLICE_THREADS;
    const int first_in_slice = threadIdx.x % SLICE_THREADS * 4, first = slice * SLICE_DIM + first_in_slice;
    const int head_records = MAX_TOKENS * layer.group, item_floats = layer.kv_heads * head_records * RECORD_FLOATS;
    float* records =
        args.partials + i64(first_item) * item_floats + (job.kv_head * head_records + job.first_row) * RECORD_FLOATS;
    const auto record = [&](int split, int row) { return records + (split * item_floats + row * RECORD_FLOATS); };
    const auto write = [&](const Part& sum, int row) {
        finish(sum, layer, job.work.token + job.token(row), job.kv_head, job.member(row), first);
    };

#pragma unroll 1
    for (int row = own_row; row < job.rows; row += ROWS_AT_ONCE) {
        Part sum, parts[KEY_WARPS];
#pragma unroll
        for (int warp = 0; warp < KEY_WARPS; ++warp) {
            const float* staged = reinterpret_cast<const float*>(rings + (slice * KEY_WARPS + warp) * RING_BYTES);
            parts[warp] = Part::read<SLICE_DIM>(staged + row * record_floats(SLICE_DIM), first_in_slice);
        }
        sum.merge(parts);
        if (SHARING && job.work.split == 0) {
            const SharedPrefix prefix = args.prefixes[item / args.pieces];
            const int head = job.kv_head * job.group + job.member(row);
            merge_records<BATCH>(sum, prefix.shares, first, [&](int share) {
                const i64 index = prefix.first_record + share * job.work.count + job.token(row);
                return args.shared_records + (index * layer.kv_heads * job.group + head) * RECORD_FLOATS;
            });
        }
        if (splits == 1) write(sum, row);
        else sum.write<STORED_DIM>(record(job.work.split, row), first);
    }
    int* arrivals = args.arrivals + first_item * gridDim.x + blockIdx.x;
    if (splits == 1 || !arrives_last(arrivals, splits)) return;

#pragma unroll 1
    for (int row = own_row; row < job.rows; row += ROWS_AT_ONCE) {
        Part sum;
        merge_records<BATCH>(sum, splits, first, [&](int split) { return record(split, row); });
        write(sum, row);
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    attend_decode(const __grid_constant__ DecodeArgs args) {
    const Layer& layer = args.layer;
    const int listed = blockIdx.y / args.pieces;
    DecodeWork work = args.work[listed];
    work.split = work.split * args.pieces + blockIdx.y % args.pieces, work.splits *= args.pieces;
    if (MAX_TOKENS == 1) work.count = 1;
    const int first_row = blockIdx.x % ROW_TILES * TILE_ROWS;
    const DecodeJob job = {work, int(blockIdx.x / ROW_TILES), layer.group, first_row,
                           min(work.count * layer.group - first_row, TILE_ROWS)};
    start_next_kernel();
    if (work.splits == 0 || job.rows <= 0) {
        if (blockIdx.y == 0) wait_for_inputs();
        return;
    }

    const int warp = warp_index(), slice = SLICES > 1 ? warp / KEY_WARPS : 0;
    const int own_keys = (warp - slice * KEY_WARPS) * KEYS, length = work.position + work.count;
    const int cached = WRITES_CACHE ? work.position : length;
    const int first_step =
        SHARING ? args.prefixes[listed].blocks * SLICES : layer.first_visible(work.position) / STEP_KEYS;
    const int steps = (length - 1) / STEP_KEYS + 1 - first_step;
    const int begin = first_step + steps * work.split / work.splits;
    const int end = first_step + steps * (work.split + 1) / work.splits;
    const int* table = layer.blocks + work.table;
    u8* ring = tile_memory() + warp * RING_BYTES;
    NewTokens& prepared = *reinterpret_cast<NewTokens*>(tile_memory() + WARPS * RING_BYTES);
    // A small cache may last in L2, and other tiles of rows read the same keys.
    const bool read_twice = ROW_TILES > 1 && work.count * layer.group > TILE_ROWS;
    const u64 policy = end - begin > STAGES && !read_twice ? read_once() : read_again();

    const auto tiles_of = [&](int step) { return ring + (step - begin) % STAGES * 2 * TILE_BYTES; };
    const auto block_of = [&](int step) { return step < end ? table[u32(step) / SLICES] : 0; };
    const auto fetch = [&](int step, int block) {
        if (step < end)
            copy_keys_and_values<KEYS, 32>(shared_address(tiles_of(step)), layer.pages(block, job.kv_head), slice,
                                           u32(step) % SLICES * STEP_KEYS + own_keys,
                                           cached - step * STEP_KEYS - own_keys, policy);
        commit_copies();
    };

    // Earlier steps wrote the cache, or this step's prefill did, whose attention kernel lets this one start
    // only afterwards. So the ring fills while the kernels before this one still run, unless one of those
    // writes the new tokens.
    int first_blocks[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i) first_blocks[i] = block_of(begin + i);
    if (!WRITES_CACHE) wait_for_inputs();
#pragma unroll
    for (int i = 0; i < STAGES; ++i) fetch(begin + i, first_blocks[i]);
    const int new_blocks[2] = {table[work.position / BLOCK_TOKENS], table[(length - 1) / BLOCK_TOKENS]};
    int firsts[2 * PRODUCTS], lasts[2 * PRODUCTS];  // the positions that this lane's rows see
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i) {
        lasts[i] = work.position + job.token(min(lane_index() / 4 + 8 * i, job.rows - 1));
        firsts[i] = layer.first_visible(lasts[i]);
        if (BIDIRECTIONAL) lasts[i] = length - 1;
    }
    prepare_tokens(layer, job, WRITES_CACHE && end * STEP_KEYS > work.position, prepared);
    WarpAttention<WARPS> attentions[] = {
        {prepared.queries, TILE_ROWS, 0, slice},
#if PRODUCTS == 2
        {prepared.queries, TILE_ROWS, 16, slice},
#endif
    };

    for (int step = begin; step < end; ++step) {
        const int next_block = block_of(step + STAGES), start = step * STEP_KEYS + own_keys;
        u8* tiles = tiles_of(step);
        await_copies<STAGES - 1>();
        __syncwarp();
        if (WRITES_CACHE && start < length && work.position < start + KEYS) {
            const int block = start / BLOCK_TOKENS == work.position / BLOCK_TOKENS ? new_blocks[0] : new_blocks[1];
            u8* pages = first_row == 0 ? layer.pages(block, job.kv_head) : nullptr;
            for (int token = 0; token < work.count; ++token)
                if (const int position = work.position + token; u32(position - start) < KEYS)
                    append_token(prepared.cells[token], slice, position, tiles, pages);
            __syncwarp();
        }
#pragma unroll
        for (int i = 0; i < PRODUCTS; ++i) {
            const int *first = firsts + 2 * i, *last = lasts + 2 * i;
            if (i == 0 || job.rows > 16)
                attentions[i].attend<KEYS>(
                    tiles, {{first[0] - start, first[1] - start}, {last[0] - start, last[1] - start}}, layer.scale);
        }
        __syncwarp();
        fetch(step + STAGES, next_block);
    }

#pragma unroll
    for (int i = 0; i < PRODUCTS; ++i)
        stage_partials<SLICE_DIM>(attentions[i].output, attentions[i].softmax, layer.scale, job.rows - 16 * i,
                                  reinterpret_cast<float*>(ring) + 16 * i * record_floats(SLICE_DIM));
    __syncthreads();
    merge_and_write(args, job, tile_memory());
}
