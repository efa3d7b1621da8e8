// Attention for sequences that have one new token: out = softmax(q Kᵀ × scale) V, with the new
// token's Q/K norm, RoPE and cache write. The cost is reading the cache.
//
// Grid: (KV heads, work items). An item is an even share of a sequence's blocks.
// Block: the KV head's queries are the 16 rows of the product. Warp w takes tokens 16w .. 16w + 15 of
// every block through a ring of its own, so warps meet only at the start and the end.
//
// Warps merge through shared memory. A sequence's items merge through `partials`: the last to arrive
// adds them all up in order, so the result does not depend on which one that is.
#include "attention/warp_attention.cuh"

struct DecodeArgs {
    Layer layer;
    const DecodeWork* work;
    float* partials;  // [items][heads][PARTIAL_FLOATS]
    int* arrivals;    // [items][KV heads], zero between kernels
};

constexpr int WARPS = 4;
constexpr int KEYS = BLOCK_TOKENS / WARPS;
constexpr int TILE_BYTES = tile_bytes(KEYS);
constexpr int RING_BYTES = STAGES * 2 * TILE_BYTES;
constexpr int PARTIAL_FLOATS = HEAD_DIM + 8;  // the output, its peak, its mass and padding
static_assert(16 * PARTIAL_FLOATS * 4 <= RING_BYTES, "a warp's partials take its ring's place");

// Four dimensions of an unnormalised output.
struct Partial {
    float4 output = {};
    float peak = -INF;  // scaled
    float mass = 0;

    INLINE static Partial read(const float* record, int first) {
        const float2 softmax = *reinterpret_cast<const float2*>(record + HEAD_DIM);
        return {*reinterpret_cast<const float4*>(record + first), softmax.x, softmax.y};
    }

    INLINE void write(float* record, int first) const {
        *reinterpret_cast<float4*>(record + first) = output;
        if (first == 0) *reinterpret_cast<float2*>(record + HEAD_DIM) = {peak, mass};
    }

    INLINE void merge(const Partial& other) {
        const float top = fmaxf(peak, other.peak), shift = top == -INF ? 0 : top;
        const float a = exp2_fast(peak - shift), b = exp2_fast(other.peak - shift);
        output = {output.x * a + other.output.x * b, output.y * a + other.output.y * b,
                  output.z * a + other.output.z * b, output.w * a + other.output.w * b};
        mass = mass * a + other.mass * b;
        peak = top;
    }

    INLINE Packed<4> finish() const {
        const float inverse = __fdividef(1.0f, mass);
        return pack({output.x * inverse, output.y * inverse, output.z * inverse, output.w * inverse});
    }
};

// The new token, normed and rotated.
struct alignas(128) NewToken {
    u8 queries[16 * HEAD_DIM * 2];  // a swizzled tile
    StoredPart key_and_value[2][HEAD_LANES];
};

INLINE void prepare_token(const Layer& layer, int token, NewToken& prepared) {
    const int members = layer.group + 2;
    for (int first = warp_index() * 32 / HEAD_LANES; first < members; first += WARPS * 32 / HEAD_LANES) {
        const int member = first + lane_index() / HEAD_LANES;
        const int read = min(member, members - 1);
        const HeadPart part = read_head(layer, token, blockIdx.x, read).turned(layer, read);
        const StoredPart stored = encode(part);
        if (member < layer.group) store_plain(prepared.queries, 16, member, as_operands(part));
        else if (member < members) prepared.key_and_value[member - layer.group][lane_index() % HEAD_LANES] = stored;
    }
    __syncthreads();
}

// One warp puts the new key and value in the cache, and in the tiles that it copied without them.
INLINE void append_token(const NewToken& prepared, u8* pages, u8* tiles, int position) {
    if (const int which = lane_index() / HEAD_LANES; which < 2) {
        const StoredPart part = prepared.key_and_value[which][lane_index() % HEAD_LANES];
        store_token(pages + which * PAGE_BYTES, BLOCK_TOKENS, position % BLOCK_TOKENS, part);
        store_token(tiles + which * TILE_BYTES, KEYS, position % KEYS, part);
    }
    __syncwarp();
}

INLINE void stage_partials(const WarpAttention& attention, const Layer& layer, float* records) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = lane_index() / 4 + 8 * half;
        const float mass = sum_over_lanes<4>(attention.softmax.mass[half]);
        if (row >= layer.group) continue;
        float2* record = reinterpret_cast<float2*>(records + row * PARTIAL_FLOATS);
#pragma unroll
        for (int j = 0; j < HEAD_CHUNKS; ++j)
            record[4 * j + lane_index() % 4] = {attention.output[4 * j + 2 * half],
                                                attention.output[4 * j + 2 * half + 1]};
        if (lane_index() % 4 == 0) record[HEAD_DIM / 2] = {attention.softmax.peak[half] * layer.scale, mass};
    }
}

// Whether this block is the last of its sequence to have written its partials.
INLINE bool arrives_last(int* arrivals, int splits) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) last = count_arrival(arrivals, splits) == splits - 1;
    return __syncthreads_or(last);
}

INLINE void merge_and_write(const DecodeArgs& args, const DecodeWork& work, const u8* rings) {
    const Layer& layer = args.layer;
    const int first_item = blockIdx.y - work.split, first_head = blockIdx.x * layer.group;
    const int first = threadIdx.x % (HEAD_DIM / 4) * 4, own_member = threadIdx.x / (HEAD_DIM / 4);
    constexpr int MEMBERS_AT_ONCE = WARPS * 32 / (HEAD_DIM / 4);
    const auto record = [&](int item, int member) {
        return args.partials + (i64(item) * layer.kv_heads * layer.group + first_head + member) * PARTIAL_FLOATS;
    };

    for (int member = own_member; member < layer.group; member += MEMBERS_AT_ONCE) {
        Partial sum;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp)
            sum.merge(Partial::read(reinterpret_cast<const float*>(rings + warp * RING_BYTES) + member * PARTIAL_FLOATS,
                                    first));
        if (work.splits == 1) store(layer.output(work.token, first_head + member) + first, sum.finish());
        else sum.write(record(blockIdx.y, member), first);
    }
    if (work.splits == 1 || !arrives_last(args.arrivals + first_item * layer.kv_heads + blockIdx.x, work.splits))
        return;

    for (int member = own_member; member < layer.group; member += MEMBERS_AT_ONCE) {
        Partial sum;
        for (int base = 0; base < work.splits; base += 8) {
            Partial parts[8];  // read together, so that their latencies overlap
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (base + i < work.splits) parts[i] = Partial::read(record(first_item + base + i, member), first);
#pragma unroll
            for (int i = 0; i < 8; ++i) sum.merge(parts[i]);
        }
        store(layer.output(work.token, first_head + member) + first, sum.finish());
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) attend_decode(const __grid_constant__ DecodeArgs args) {
    __shared__ NewToken prepared;
    const Layer& layer = args.layer;
    const DecodeWork work = args.work[blockIdx.y];
    start_next_kernel();
    if (work.splits == 0) {
        if (blockIdx.y == 0) wait_for_inputs();
        return;
    }

    const int warp = warp_index();
    const int first_key = layer.first_visible(work.position), first_page = first_key / BLOCK_TOKENS;
    const int pages = work.position / BLOCK_TOKENS + 1 - first_page;
    const int begin = first_page + pages * work.split / work.splits;
    const int end = first_page + pages * (work.split + 1) / work.splits;
    const int* table = layer.blocks + work.table;
    u8* ring = tile_memory() + warp * RING_BYTES;
    const u64 policy = end - begin > STAGES ? read_once() : read_again();  // a small cache may last in L2

    const auto tiles_of = [&](int page) { return ring + (page - begin) % STAGES * 2 * TILE_BYTES; };
    const auto block_of = [&](int page) { return page < end ? table[page] : 0; };
    const auto fetch = [&](int page, int block) {
        if (page < end)
            copy_keys_and_values<KEYS, 32>(shared_address(tiles_of(page)), layer.pages(block, blockIdx.x), warp * KEYS,
                                           work.position - page * BLOCK_TOKENS - warp * KEYS, policy);
        commit_copies();
    };

    // Earlier steps wrote the cache, or this step's prefill did, whose attention kernel lets this one start
    // only afterwards. So the ring fills while the kernels before this one still run.
    int first_blocks[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i) first_blocks[i] = block_of(begin + i);
#pragma unroll
    for (int i = 0; i < STAGES; ++i) fetch(begin + i, first_blocks[i]);
    const int newest_block = table[work.position / BLOCK_TOKENS];
    for (int i = threadIdx.x; i < sizeof prepared.queries / 16; i += WARPS * 32)
        reinterpret_cast<uint4*>(prepared.queries)[i] = {};
    if (layer.q_gamma && threadIdx.x < 2 * HEAD_SLABS)
        prefetch_line((threadIdx.x % 2 ? layer.q_gamma : layer.k_gamma) + threadIdx.x / 2 * SLAB_WIDTH);
    __syncthreads();

    wait_for_inputs();
    prepare_token(layer, work.token, prepared);
    WarpAttention attention(prepared.queries, 16, 0);

    for (int page = begin; page < end; ++page) {
        const int next_block = block_of(page + STAGES);
        const int start = page * BLOCK_TOKENS + warp * KEYS, first = first_key - start, last = work.position - start;
        u8* tiles = tiles_of(page);
        await_copies<STAGES - 1>();
        __syncwarp();
        if (0 <= last && last < KEYS)
            append_token(prepared, layer.pages(newest_block, blockIdx.x), tiles, work.position);
        attention.attend<KEYS>(tiles, {{first, first}, {last, last}}, layer.scale);
        __syncwarp();
        fetch(page + STAGES, next_block);
    }

    stage_partials(attention, layer, reinterpret_cast<float*>(ring));
    __syncthreads();
    merge_and_write(args, work, tile_memory());
}
