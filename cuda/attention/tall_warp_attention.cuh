// One warp's flash attention for 32 query rows, as two strips of 16, on mma.sync. The cache is plain, and one slice.
//
// Shared memory bounds a warp of 16 rows, which loads a fragment for every two products. Here each fragment of keys or
// values serves four. The outputs then fill half of the registers, so the queries stay in shared memory.
#pragma once
#include "attention/warp_attention.cuh"

struct TallWarpAttention {
    static constexpr int STRIPS = 2;

    u32 queries;  // a swizzled tile of PREFILL_TILE rows
    int first_row;
    float output[STRIPS][STORED_DIM / 2] = {};
    OnlineSoftmax softmax[STRIPS];

    // As WarpAttention's, with `visible(strip)` for each strip.
    template <int KEYS, class VisibleTo>
    INLINE void attend(const u8* tiles, VisibleTo visible, float scale, bool masked) {
        const int lane = lane_index(), key_row = lane / 16 * 8 + lane % 8;
        float scores[STRIPS][KEYS / 2] = {};
#pragma unroll
        for (int chunk = 0; chunk < STORED_DIM / 8; chunk += 2) {
            u32 q[STRIPS][4], k[4];
#pragma unroll
            for (int s = 0; s < STRIPS; ++s)
                load_matrices(q[s], queries + tile_offset(first_row + lane % 16, chunk + lane / 16, PREFILL_TILE) +
                                        s * 16 * SLAB_ROW_BYTES);
#pragma unroll
            for (int n = 0; n < KEYS / 16; ++n) {
                load_matrices(k, shared_address(tiles) + tile_offset(n * 16 + key_row, chunk + lane / 8 % 2, KEYS));
#pragma unroll
                for (int s = 0; s < STRIPS; ++s) {
                    mma(scores[s] + 8 * n, q[s], k[0], k[1]);
                    mma(scores[s] + 8 * n + 4, q[s], k[2], k[3]);
                }
            }
        }

        if (masked) hide(scores[0], visible(0)), hide(scores[1], visible(1));
        u32 weights[STRIPS][KEYS / 16][4];
        bool raised = false;  // far into a sequence, few tiles raise a peak
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
            softmax[s].absorb(scores[s], scale);
            as_operands(weights[s], scores[s]);
            raised |= softmax[s].decay[0] != 1 || softmax[s].decay[1] != 1;
        }
        if (__any_sync(ALL_LANES, raised)) softmax[0].rescale(output[0]), softmax[1].rescale(output[1]);

#pragma unroll
        for (int n = 0; n < KEYS / 16; ++n)
            read_values<KEYS>(tiles + tile_bytes<STORED_DIM>(KEYS), n, [&](int d, const u32(&v)[4]) {
#pragma unroll
                for (int s = 0; s < STRIPS; ++s) {
                    mma(output[s] + 8 * d, weights[s][n], v[0], v[1]);
                    mma(output[s] + 8 * d + 4, weights[s][n], v[2], v[3]);
                }
            });
    }
};
