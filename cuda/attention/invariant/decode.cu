// Batch-invariant attention for sequences with a few new tokens, and those tokens' norms, RoPE and cache write. It
// does a prefill kernel's arithmetic, in the order of segments.cuh. On Hopper that rests on mma.sync and wgmma
// rounding alike.
//
// Grid: (KV heads × tiles of 16 rows, work items). The rows are a KV head's queries, token after token. Each item
// but a sequence's first takes one of its oldest segments, and the first takes the rest. The last to arrive merges
// them. Block: four warps go through the tiles together, since the order lets them split no sum. Each scores a quarter
// of a tile's keys. Then each weighs all of the scores, and adds up a quarter of the values' dimensions.
#include "attention/invariant/segments.cuh"
#include "attention/partials.cuh"
#include "attention/warp_attention.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;
constexpr int KEYS = TILE_KEYS;
constexpr int PAGES = ceil_div(KEYS, BLOCK_TOKENS), PAGE_KEYS = KEYS / PAGES;  // of a tile
constexpr int STAGES = 3;                                                      // each holds keys or values
constexpr int OWN_DIMS = STORED_DIM / WARPS;
static_assert(!CODED);

using Result = Attended<OWN_DIMS / 2>;

struct DecodeArgs {
    Layer layer;
    const DecodeWork* work;
    void* results;  // Result[items][gridDim.x][THREADS]
    int* arrivals;  // [items][gridDim.x], zero between kernels
    int row_tiles;
};

struct Shared {
    u8 ring[STAGES][tile_bytes<STORED_DIM>(KEYS)];  // swizzled tiles
    u8 queries[tile_bytes<STORED_DIM>(16)];
    float4 scores[KEYS / 8][32];  // C fragments
};

// A block's rows and keys.
struct Share {
    DecodeWork work;
    int kv_head, first_row, rows;
    int items;       // those of the sequence that have a segment
    int begin, end;  // positions

    INLINE Share(const DecodeArgs& args)
        : work(args.work[blockIdx.y]),
          kv_head(blockIdx.x / args.row_tiles),
          first_row(blockIdx.x % args.row_tiles * 16),
          rows(min(work.count * args.layer.group - first_row, 16)) {
        const int first_key = args.layer.first_visible(work.position), length = work.position + work.count;
        const int oldest = segment_of(first_key);
        items = min(work.splits, segment_of(max(length - 1, 0)) - oldest + 1);
        const int segment = oldest + max(items - 1 - work.split, 0);
        begin = max(first_key, segment_start(segment));
        end = work.split ? segment_start(segment + 1) : length;
    }
};

// Where the tile that starts at `key` lies.
struct TilePages {
    int key, blocks[PAGES];

    INLINE TilePages(const Layer& layer, const Share& share, int key) : key(key) {
#pragma unroll
        for (int page = 0; page < PAGES; ++page) {
            const int first = key + page * PAGE_KEYS;
            const bool needed = first < share.end && first + PAGE_KEYS > share.begin;
            blocks[page] = needed ? layer.blocks[share.work.table + first / BLOCK_TOKENS] : 0;
        }
    }

    // Calls visit(offset in the tile, source, whether the share has it) for this thread's chunks of the keys or values.
    template <class Visit>
    INLINE void for_each_chunk(const Layer& layer, const Share& share, Kind kind, Visit visit) const {
#pragma unroll
        for (int page = 0; page < PAGES; ++page) {
            const u8* source = layer.pages(blocks[page], share.kv_head) + (kind - KEY) * PAGE_BYTES +
                               (key & (BLOCK_TOKENS - 1)) * SLAB_ROW_BYTES + threadIdx.x * 16;
#pragma unroll
            for (int row = 0; row < PAGE_KEYS; row += THREADS / 8) {
                const int position = key + page * PAGE_KEYS + row + threadIdx.x / 8;
#pragma unroll
                for (int slab = 0; slab < STORED_DIM / SLAB_WIDTH; ++slab)
                    visit((slab * KEYS + page * PAGE_KEYS + row) * SLAB_ROW_BYTES,
                          source + slab * PAGE_SLAB_BYTES + row * SLAB_ROW_BYTES,
                          share.begin <= position && position < share.end);
            }
        }
    }

    // Positions outside the share come out as zeros. A tile before the share is not copied.
    INLINE void fetch(const Layer& layer, const Share& share, Kind kind, u8* tile, u64 policy) const {
        const u32 target = lane_address(shared_address(tile) + threadIdx.x * 16);
        if (key + KEYS > share.begin)
            for_each_chunk(layer, share, kind, [&](int offset, const u8* source, bool present) {
                copy_chunk(target + offset, source, present * 16, policy);
            });
        commit_copies();
    }

    INLINE void prefetch(const Layer& layer, const Share& share, Kind kind) const {
        if (threadIdx.x % 8 == 0)
            for_each_chunk(layer, share, kind, [](int, const u8* source, bool present) {
                if (present) prefetch_line(source);
            });
    }
};

// Norms and rotates the queries into their tile, and with `writes`, the new keys and values into the cache. Every
// block that will read those writes them, with the same bits.
INLINE void turn_heads(const Layer& layer, const Share& share, bool writes, u8* queries) {
    const int heads = share.rows + (writes ? 2 * share.work.count : 0);
    for (int first = warp_index() * 32 / HEAD_LANES; first < heads; first += THREADS / HEAD_LANES) {
        const int own = first + lane_index() / HEAD_LANES, cell = min(own, heads - 1) - share.rows;
        const int row = share.first_row + min(own, share.rows - 1), offset = cell < 0 ? row / layer.group : cell / 2;
        const int token = share.work.token + offset, position = share.work.position + offset;
        const Kind kind = cell < 0 ? QUERY : Kind(KEY + cell % 2);
        const int block = layer.blocks[share.work.table + position / BLOCK_TOKENS];
        const HeadNorm norm(layer, kind);
        const LaneChunks chunks = LaneChunks::read(kind, layer.input(token, kind, share.kv_head, row % layer.group));
        const StoredPart part =
            as_operands(RawPart::read(kind, chunks, angles_of(layer, token)).turned(layer, kind, norm, position));
        if (own < share.rows) store_plain(queries, 16, own, part);
        else if (own < heads)
            store_plain(layer.pages(block, share.kv_head) + (kind - KEY) * PAGE_BYTES, BLOCK_TOKENS,
                        position % BLOCK_TOKENS, part);
    }
    __syncthreads();
}

// A warp scores every fourth group of 16 keys. Hopper's prefill sums a wide head in one run, and the portable one
// sums each slice apart.
INLINE void score_keys(Shared& shared, const u8* keys) {
    constexpr int GROUPS = ceil_div(KEYS / 16, WARPS);
    const int warp = warp_index(), lane = lane_index();
    if (warp >= KEYS / 16) return;
    float scores[GROUPS][8] = {};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
        const WarpAttention<WARPS> loaded(shared.queries, 16, 0, slice);
#pragma unroll
        for (int i = 0; i < GROUPS; ++i) {
            float part[8] = {};
            float* sums = HOPPER || slice == 0 ? scores[i] : part;
            read_keys<KEYS>(keys + slice * tile_bytes<SLICE_DIM>(KEYS), warp + i * WARPS, [&](int d, const u32(&k)[4]) {
                mma(sums, loaded.queries[d], k[0], k[1]);
                mma(sums + 4, loaded.queries[d], k[2], k[3]);
            });
            for (int j = 0; !HOPPER && slice > 0 && j < 8; ++j) scores[i][j] += part[j];
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
        const float* four = scores[i / 2] + i % 2 * 4;
        shared.scores[2 * (warp + i / 2 * WARPS) + i % 2][lane] = {four[0], four[1], four[2], four[3]};
    }
}

INLINE void add_values(float (&output)[OWN_DIMS / 2], OnlineSoftmax& softmax, const Shared& shared, const u8* values,
                       Visible visible, float scale) {
    const int lane = lane_index(), chunk = warp_index() * OWN_DIMS / 8 + lane / 16;
    float scores[KEYS / 2];
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 4) {
        const float4 four = shared.scores[i / 4][lane];
        scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
    }
    if (max(visible.first[0], visible.first[1]) > 0 || min(visible.last[0], visible.last[1]) < KEYS - 1)
        hide(scores, visible);
    softmax.absorb(scores, scale);
    softmax.rescale(output);
    u32 weights[KEYS / 16][4];
    as_operands(weights, scores);
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n)
#pragma unroll
        for (int d = 0; d < OWN_DIMS / 16; ++d) {
            u32 v[4];
            load_matrices_transposed(v, shared_address(values) + tile_offset(n * 16 + lane % 16, chunk + 2 * d, KEYS));
            mma(output + 8 * d, weights[n], v[0], v[1]);
            mma(output + 8 * d + 4, weights[n], v[2], v[3]);
        }
}

// Whether this block is the last of its sequence to arrive. If so it gets the result of all the items.
INLINE bool merge_items(float (&output)[OWN_DIMS / 2], OnlineSoftmax& softmax, const DecodeArgs& args,
                        const Share& share) {
    const int first = (blockIdx.y - share.work.split) * gridDim.x + blockIdx.x, stride = gridDim.x * THREADS;
    Result* results = static_cast<Result*>(args.results) + i64(first) * THREADS + threadIdx.x;
    const bool has_row = lane_index() / 4 < share.rows;
    if (has_row) results[share.work.split * stride].set(output, softmax);
    if (!arrives_last(args.arrivals + first, share.items)) return false;
    if (!has_row) return true;

    constexpr int BATCH = OWN_DIMS <= 32 ? 6 : 128 / OWN_DIMS;  // read together, so that their latencies overlap
    results[0].get(output, softmax);
    for (int base = 1; base < share.items; base += BATCH) {
        Result older[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) older[i] = results[min(base + i, share.items - 1) * stride];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (base + i >= share.items) break;
            Result newer;
            newer.set(output, softmax);
            older[i].get(output, softmax);
            newer.add_to(output, softmax, args.layer.scale);
        }
    }
    return true;
}

// The arithmetic is that of output.cuh's write_rows.
INLINE void write_heads(const float (&output)[OWN_DIMS / 2], const OnlineSoftmax& softmax, const Layer& layer,
                        const Share& share) {
    const int first = warp_index() * OWN_DIMS + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float mass = sum_over_lanes<4>(softmax.mass[half]);
        if (lane_index() / 4 + 8 * half >= share.rows) continue;
        const int row = share.first_row + lane_index() / 4 + 8 * half;
        const int token = share.work.token + row / layer.group, member = row % layer.group;
        const int head = share.kv_head * layer.group + member;
        const float sink = layer.sinks ? layer.sink(head) : -INF;
        const float inverse = __fdividef(1.0f, mass + exp2_fast(sink - softmax.peak[half] * layer.scale));
#pragma unroll
        for (int j = 0; j < OWN_DIMS / 8; ++j) {
            if (is_padding(first / 8 + j)) continue;
            Packed<2> pair = {pack(output[4 * j + 2 * half] * inverse, output[4 * j + 2 * half + 1] * inverse)};
            if constexpr (GATED) pair = gated(pair, load<2>(layer.gate(token, share.kv_head, member) + first + 8 * j));
            store(layer.output(token, head) + first + 8 * j, pair);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend_decode(const __grid_constant__ DecodeArgs args) {
    const Layer& layer = args.layer;
    const Share share(args);
    start_next_kernel();
    if (share.work.split >= share.items || share.rows <= 0) {
        if (blockIdx.y == 0) wait_for_inputs();
        return;
    }

    Shared& shared = *reinterpret_cast<Shared*>(tile_memory());
    const bool only_reader = share.work.count * layer.group <= 16;
    const u64 policy = only_reader && share.end - share.begin > KEYS ? read_once() : read_again();
    int key = (share.end - 1) / KEYS * KEYS;  // a tile's first
    const TilePages newest(layer, share, key);
    TilePages next(layer, share, key - KEYS);
    int positions[2];  // of this lane's rows
#pragma unroll
    for (int half = 0; half < 2; ++half)
        positions[half] =
            share.work.position + (share.first_row + min(lane_index() / 4 + 8 * half, share.rows - 1)) / layer.group;

    // As in attention/decode.cu, what earlier tokens wrote may be read before the wait. A tile with new tokens
    // comes only as far as L2.
    const bool has_new_tokens = share.end > share.work.position;
    const auto fill_ring = [&] {
        newest.fetch(layer, share, KEY, shared.ring[0], policy);
        newest.fetch(layer, share, VALUE, shared.ring[1], policy);
    };
    if (has_new_tokens) newest.prefetch(layer, share, KEY), newest.prefetch(layer, share, VALUE);
    else fill_ring();
    next.prefetch(layer, share, KEY), next.prefetch(layer, share, VALUE);
    wait_for_inputs();
    turn_heads(layer, share, WRITES_CACHE && has_new_tokens, shared.queries);
    if (has_new_tokens) fill_ring();

    float output[OWN_DIMS / 2] = {};
    OnlineSoftmax softmax;
    Local<Result> memory;
    NewerSegments<OWN_DIMS / 2> newer = {memory, layer.scale};
    for (int stage = 0;; stage = (stage + 2) % STAGES, key -= KEYS) {
        const TilePages after_next(layer, share, key - 2 * KEYS);
        await_copies<1>();
        __syncthreads();  // the keys are in, and the last tile's values and scores are free
        next.fetch(layer, share, KEY, shared.ring[(stage + 2) % STAGES], policy);
        score_keys(shared, shared.ring[stage]);
        await_copies<1>();
        __syncthreads();  // the values and the scores are in, and the keys are free
        next.fetch(layer, share, VALUE, shared.ring[stage], policy);
        next = after_next;

        Visible visible;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            visible.first[half] = layer.first_visible(positions[half]) - key;
            visible.last[half] = (BIDIRECTIONAL ? share.work.position + share.work.count - 1 : positions[half]) - key;
        }
        add_values(output, softmax, shared, shared.ring[(stage + 1) % STAGES], visible, layer.scale);
        if (key <= share.begin) break;
        if (starts_segment(key)) newer.take(output, softmax);
    }
    newer.add_to(output, softmax);
    if (share.items == 1 || merge_items(output, softmax, args, share)) write_heads(output, softmax, layer, share);
}
