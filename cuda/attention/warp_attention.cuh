// One warp's flash attention for 16 query rows and one slice of the head, on mma.sync.
#pragma once
#include "attention/output.cuh"
#include "common/mma.cuh"

// These two call use(d, b) with the B fragments of 16 tokens and dimensions 16d .. 16d + 15.

// b[0], b[1] is for tokens 0 .. 7, and b[2], b[3] for the rest.
template <int KEYS, class Use>
INLINE void read_keys(const u8* tile, int group_index, Use use) {
    const int lane = lane_index(), row = lane / 16 * 8 + lane % 8, second = lane / 8 % 2;
    const auto& group = reinterpret_cast<const CodedGroup<SLICE_DIM>*>(tile)[group_index];
    const u32 ranges[2] = {CODED ? group.ranges[lane / 4] : 0, CODED ? group.ranges[lane / 4 + 8] : 0};
#pragma unroll
    for (int chunk = 0; chunk < stored_chunks(SLICE_DIM); chunk += 2) {
        u32 m[4];  // matrix i is chunk + i % 2, tokens 8 (i / 2) on
        if constexpr (!CODED) {
            load_matrices(m, shared_address(tile) + tile_offset(group_index * 16 + row, chunk + second, KEYS));
            use(chunk / 2, m);
            continue;
        }
        load_matrices(m, shared_address(&group.codes[chunk + second][row]));
#pragma unroll
        for (int eighth = 0; eighth < 2 * FIELDS; eighth += 2) {
            u32 b[4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                b[i] = decode_pair(m[i / 2 * 2 + eighth / FIELDS], eighth % FIELDS + i % 2, low_twice(ranges[i / 2]),
                                   high_twice(ranges[i / 2]));
            use((chunk * FIELDS + eighth) / 2, b);
        }
    }
}

// b[0], b[1] is for the first eight dimensions, and b[2], b[3] for the rest.
template <int KEYS, class Use>
INLINE void read_values(const u8* tile, int group_index, Use use) {
    const int lane = lane_index(), row = lane % 16, second = lane / 16;
    const auto& group = reinterpret_cast<const CodedGroup<SLICE_DIM>*>(tile)[group_index];
    u32 scales[2], zeros[2];
#pragma unroll
    for (int half = 0; CODED && half < 2; ++half) {
        const uint2 two = reinterpret_cast<const uint2*>(group.ranges)[half * 4 + lane % 4];
        scales[half] = __byte_perm(two.x, two.y, 0x5410), zeros[half] = __byte_perm(two.x, two.y, 0x7632);
    }
#pragma unroll
    for (int chunk = 0; chunk < stored_chunks(SLICE_DIM); chunk += 2) {
        u32 m[4];  // matrix i is chunk + i / 2, tokens 8 (i % 2) on
        if constexpr (!CODED) {
            load_matrices_transposed(m,
                                     shared_address(tile) + tile_offset(group_index * 16 + row, chunk + second, KEYS));
            use(chunk / 2, m);
            continue;
        }
        load_matrices_transposed(m, shared_address(&group.codes[chunk + second][row]));
#pragma unroll
        for (int eighth = 0; eighth < 2 * FIELDS; eighth += 2) {
            u32 b[4];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                b[i] =
                    decode_pair(m[eighth / FIELDS * 2 + i % 2], eighth % FIELDS + i / 2, scales[i % 2], zeros[i % 2]);
            use((chunk * FIELDS + eighth) / 2, b);
        }
    }
}

// A block has WARPS warps, the first slice's first. With several slices, all of them call `attend` together.
template <int WARPS>
struct WarpAttention {
    u32 queries[SLICE_DIM / 16][4];  // A fragments
    float output[SLICE_DIM / 2] = {};
    OnlineSoftmax softmax;
    float4* exchange;  // for the slices' parts of the scores

    // The queries are 16 rows of a swizzled tile, which `attend` overwrites.
    INLINE WarpAttention(u8* tile, int tile_rows, int first_row, int slice)
        : exchange(reinterpret_cast<float4*>(tile)) {
        const int row = first_row + lane_index() % 16, chunk = slice * SLICE_DIM / 8 + lane_index() / 16;
#pragma unroll
        for (int d = 0; d < SLICE_DIM / 16; ++d)
            load_matrices(queries[d], shared_address(tile) + tile_offset(row, chunk + 2 * d, tile_rows));
    }

    // Attends to a tile of KEYS keys, and the tile of values after it. Hidden values must be finite,
    // since 0 × NaN is NaN. Without `masked`, every row sees every key.
    template <int KEYS>
    INLINE void attend(const u8* tiles, Visible visible, float scale, bool masked = true) {
        float scores[KEYS / 2] = {};
#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n)
            read_keys<KEYS>(tiles, n, [&](int d, const u32(&k)[4]) {
                mma(scores + 8 * n, queries[d], k[0], k[1]);
                mma(scores + 8 * n + 4, queries[d], k[2], k[3]);
            });

        if constexpr (SLICES > 1) sum_over_slices<WARPS, SLICES>(scores, exchange);
        if (masked) hide(scores, visible);
        softmax.absorb(scores, scale);
        // Far into a sequence, few tiles raise a peak.
        if (masked || __any_sync(ALL_LANES, softmax.decay[0] != 1 || softmax.decay[1] != 1)) softmax.rescale(output);
        u32 weights[KEYS / 16][4];
        as_operands(weights, scores);

#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n)
            read_values<KEYS>(tiles + tile_bytes<SLICE_DIM>(KEYS), n, [&](int d, const u32(&v)[4]) {
                mma(output + 8 * d, weights[n], v[0], v[1]);
                mma(output + 8 * d + 4, weights[n], v[2], v[3]);
            });
    }
};
