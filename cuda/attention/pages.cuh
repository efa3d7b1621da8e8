// A page: the keys, or the values, of 64 tokens of one KV head. The cache is
// [block][KV head][keys, values][page]. A tile is a page's layout for any multiple of 16 tokens, so pages
// reach shared memory by plain contiguous copies.
//
// A head is stored with STORED_DIM dimensions: HEAD_DIM, padded with zeros to a power of two. A warp's
// registers hold 128 dimensions, so the mma.sync kernels cut a wider head into slices, a warp to each.
//
// With KV_BITS 16, a tile is the swizzled tile of copy.cuh.
//
// With 8 or 4, a token is codes, and a float16 scale and zero: x = code × scale + zero. A tile is a run
// of CodedGroups. A chunk of 16 bytes covers 8 × FIELDS dimensions, of which 8 f + i is field f of
// half-word i. So whichever way ldmatrix reads it, masking one field of a register gives two adjacent
// entries of a fragment. Operands are then float16, since bfloat16 cannot count to 255 above its MAGIC.
#pragma once
#include "common/codes.cuh"
#include "common/copy.cuh"
#include "common/layouts.cuh"
#include "common/threads.cuh"

constexpr bool CODED = KV_BITS < 16;
constexpr int SLICE_DIM = STORED_DIM < 128 ? STORED_DIM : 128;
constexpr int SLICES = STORED_DIM / SLICE_DIM;
constexpr int FIELDS = 16 / KV_BITS;

// The chunks of 16 bytes that hold that many dimensions.
__device__ constexpr int stored_chunks(int dimensions) { return dimensions / 8 / FIELDS; }

template <int DIM>
struct CodedGroup {
    uint4 codes[stored_chunks(DIM)][16];
    u32 ranges[16];  // the scale in the low half, the zero in the high
};

template <int DIM>
__device__ constexpr int tile_bytes(int tokens) {
    return CODED ? tokens / 16 * sizeof(CodedGroup<DIM>) : tokens * DIM * 2;
}

constexpr int PAGE_BYTES = tile_bytes<STORED_DIM>(BLOCK_TOKENS);
constexpr int PAGE_SLAB_BYTES = BLOCK_TOKENS * SLAB_ROW_BYTES;  // of a plain page

// The operands for one field of a word of codes. `scales` and `zeros` are pairs.
INLINE u32 decode_pair(u32 word, int field, u32 scales, u32 zeros) {
    return fma_pairs(integer_pair<CODED ? KV_BITS : 1>(word, field, twice(MAGIC) | SIGNS), scales, zeros);
}

// HEAD_LANES adjacent lanes share a head, and lane j holds stored dimensions 8j .. 8j + 7 of each half.
constexpr int HEAD_LANES = STORED_DIM / 16;

struct HeadPart {
    float halves[2][8];
    bool padding[2];
};

// A lane's part of a head, ready to be stored: a chunk from each half.
struct StoredPart {
    uint4 chunks[2];
    u32 range;
};

INLINE StoredPart as_operands(const HeadPart& part) {
    StoredPart stored = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float (&x)[8] = part.halves[half];
        stored.chunks[half] = {pack_operands(x[0], x[1]), pack_operands(x[2], x[3]), pack_operands(x[4], x[5]),
                               pack_operands(x[6], x[7])};
    }
    return stored;
}

// A key or a value as the cache holds it. FIELDS lanes end up with the same chunks. Whole warps call this.
INLINE StoredPart encode(const HeadPart& part) {
    if constexpr (!CODED) return as_operands(part);
    constexpr int TOP = (1 << KV_BITS) - 1;
    float high = -INF, negated_low = -INF, poison = 0;  // a NaN or an infinity must not be clipped away
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const float x = part.halves[i / 8][i % 8];
        if (!part.padding[i / 8]) high = fmaxf(high, x), negated_low = fmaxf(negated_low, -x), poison += x * 0;
    }
    high = max_over_lanes<HEAD_LANES>(high) + sum_over_lanes<HEAD_LANES>(poison);
    const float low = -max_over_lanes<HEAD_LANES>(negated_low);
    StoredPart stored = {{}, pack_operands((high - low) / TOP, low)};
    const float scale = from_float16(u16(stored.range)), zero = from_float16(stored.range >> 16);

    u32 words[8] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const u32 code = scale == 0 ? 0 : min(max(__float2int_rn((part.halves[i / 8][i % 8] - zero) / scale), 0), TOP);
        words[i / 2] |= code << i % 2 * 16;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = sum_over_lanes<FIELDS>(words[i] << threadIdx.x % FIELDS * KV_BITS);
    stored.chunks[0] = {words[0], words[1], words[2], words[3]},
    stored.chunks[1] = {words[4], words[5], words[6], words[7]};
    return stored;
}

INLINE void store_plain(u8* tile, int tile_rows, int row, const StoredPart& part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int chunk = half * HEAD_LANES + threadIdx.x % HEAD_LANES;
        *reinterpret_cast<uint4*>(tile + tile_offset(row, chunk, tile_rows)) = part.chunks[half];
    }
}

// Calls use(index, chunk) for those of this lane's chunks that it is the one to store.
template <class Use>
INLINE void for_own_chunks(const StoredPart& part, Use use) {
    const int lane = threadIdx.x % HEAD_LANES;
    if (lane % FIELDS) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) use((half * HEAD_LANES + lane) / FIELDS, part.chunks[half]);
}

// Writes one chunk of a token of a page or tile. The range goes with the first.
template <int DIM>
INLINE void store_chunk(u8* tile, int tile_rows, int row, int chunk, uint4 words, u32 range) {
    if constexpr (CODED) {
        CodedGroup<DIM>& group = reinterpret_cast<CodedGroup<DIM>*>(tile)[row / 16];
        group.codes[chunk][row % 16] = words;
        if (chunk == 0) group.ranges[row % 16] = range;
    } else {
        *reinterpret_cast<uint4*>(tile + tile_offset(row, chunk, tile_rows)) = words;
    }
}

// One token's key or value, outside any tile.
struct Cell {
    uint4 chunks[stored_chunks(STORED_DIM)];
    u32 range;

    INLINE void store(const StoredPart& part) {
        for_own_chunks(part, [&](int chunk, uint4 words) { chunks[chunk] = words; });
        if (CODED && threadIdx.x % HEAD_LANES == 0) range = part.range;
    }
};

// THREADS threads start copying one slice of KEYS tokens of a block, from `first` on, as a tile of keys and
// one of values. Tokens from `present` on come out as zeros, whatever the cache holds there.
template <int KEYS, int THREADS>
INLINE void copy_keys_and_values(u32 tiles, const u8* pages, int slice, int first, int present, u64 policy) {
    constexpr int TILE_BYTES = tile_bytes<SLICE_DIM>(KEYS);
    const int thread = threadIdx.x % THREADS;
    const u32 target = lane_address(tiles + thread * 16);
    if constexpr (CODED) {
        constexpr int CODE_CHUNKS = stored_chunks(SLICE_DIM) * 16, GROUP_CHUNKS = sizeof(CodedGroup<SLICE_DIM>) / 16;
#pragma unroll
        for (int round = 0; round < ceil_div(TILE_BYTES / 16, THREADS); ++round) {
            const int chunk = round * THREADS + thread, group = chunk / GROUP_CHUNKS;
            const int range = (chunk % GROUP_CHUNKS - CODE_CHUNKS) * 4, left = present - group * 16;
            const int bytes = range < 0 ? (left > 0) * 16 : min(max(left - range, 0), 4) * 4;  // any code is finite
            const int other_slices = group * (SLICES - 1) + (range < 0 ? slice : SLICES - 1);  // that lie before it
            const u8* source = pages + tile_bytes<STORED_DIM>(first) + (chunk + other_slices * CODE_CHUNKS) * 16;
            for (int which = 0; which < 2 && chunk < TILE_BYTES / 16; ++which)
                copy_chunk(target + which * TILE_BYTES + round * THREADS * 16, source + which * PAGE_BYTES, bytes,
                           policy);
        }
    } else {
        constexpr int SLABS = SLICE_DIM / SLAB_WIDTH;
        const u8* source = pages + slice * SLABS * PAGE_SLAB_BYTES + first * SLAB_ROW_BYTES;
#pragma unroll
        for (int slab = 0; slab < 2 * SLABS; ++slab)
#pragma unroll
            for (int round = 0; round < KEYS * 8 / THREADS; ++round) {
                const int chunk = round * THREADS + thread;
                copy_chunk(target + slab * KEYS * SLAB_ROW_BYTES + round * THREADS * 16,
                           source + slab / SLABS * PAGE_BYTES + slab % SLABS * PAGE_SLAB_BYTES + chunk * 16,
                           (chunk / 8 < present) * 16, policy);
            }
    }
}
