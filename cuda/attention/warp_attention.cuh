// One warp's flash attention for 16 query rows, on mma.sync.
#pragma once
#include "attention/softmax.cuh"
#include "common/mma.cuh"

struct WarpAttention {
    u32 queries[HEAD_DIM / 16][4];  // A fragments
    float output[HEAD_DIM / 2] = {};
    OnlineSoftmax softmax;

    // Attends to tiles of KEYS keys and values. Hidden values must be finite, since 0 × NaN is NaN.
    template <int KEYS>
    INLINE void attend(u32 keys, u32 values, Visible visible, float scale) {
        const int lane = lane_index();
        float scores[KEYS / 2] = {};
#pragma unroll
        for (int d = 0; d < HEAD_DIM / 16; ++d)
#pragma unroll
            for (int n = 0; n < KEYS / 16; ++n) {
                u32 k[4];
                load_matrices(k, keys + tile_offset(n * 16 + lane / 16 * 8 + lane % 8, 2 * d + lane / 8 % 2, KEYS));
                mma(scores + 8 * n, queries[d], k[0], k[1]);
                mma(scores + 8 * n + 4, queries[d], k[2], k[3]);
            }

        hide(scores, visible);
        softmax.absorb(scores, scale);
        softmax.rescale(output);
        u32 weights[KEYS / 16][4];
        as_operands(weights, scores);

#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n)
#pragma unroll
            for (int d = 0; d < HEAD_DIM / 16; ++d) {
                u32 v[4];
                load_matrices_transposed(v, values + tile_offset(n * 16 + lane % 16, 2 * d + lane / 16, KEYS));
                mma(output + 8 * d, weights[n], v[0], v[1]);
                mma(output + 8 * d + 4, weights[n], v[2], v[3]);
            }
    }
};

// THREADS threads start copying KEYS tokens of a block's keys, then of its values, as two tiles.
// `source` is the first token's row in the page of keys. Rows from `present` on become zeros.
template <int KEYS, int THREADS>
INLINE void copy_keys_and_values(u32 target, const u8* source, int present) {
    const int thread = threadIdx.x % THREADS;
#pragma unroll
    for (int slab = 0; slab < 2 * HEAD_SLABS; ++slab)
#pragma unroll
        for (int round = 0; round < KEYS * 8 / THREADS; ++round) {
            const int chunk = round * THREADS + thread;
            copy_chunk(target + slab * KEYS * SLAB_ROW_BYTES + chunk * 16, source + slab * PAGE_SLAB_BYTES + chunk * 16,
                       chunk / 8 < present);
        }
}
