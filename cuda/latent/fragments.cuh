// Moves mma.cuh's fragments from and to rows in global memory, and out of swizzled tiles.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "common/threads.cuh"

// N A fragments, side by side. `upper` is this lane's row g, and `lower` its row g + 8.
template <int N>
INLINE void load_fragments(u32 (&a)[N][4], const Half* upper, const Half* lower) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i)
        a[i / 4][i % 4] = reinterpret_cast<const u32*>(i % 2 ? lower : upper)[i / 2 * 4 + lane_index() % 4];
}

// Two B fragments from 16 rows and two chunks of a tile with k along its rows: b[0], b[1] for the first 8 rows.
INLINE void load_b(u32 (&b)[4], u32 tile, int tile_rows, int row, int chunk) {
    const int lane = lane_index();
    load_matrices(b, tile + tile_offset(row + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2, tile_rows));
}

// The same with k running down the rows: b[0], b[1] for the first chunk.
INLINE void load_b_down(u32 (&b)[4], u32 tile, int tile_rows, int row, int chunk) {
    load_matrices_transposed(b, tile + tile_offset(row + lane_index() % 16, chunk + lane_index() / 16, tile_rows));
}

// Writes row g + 8 `half` of C fragments, times a factor, if it exists. Whole warps call this.
template <int N>
INLINE void store_row(const float (&c)[N], int half, float factor, Half* row, bool exists) {
    uint4* target = reinterpret_cast<uint4*>(row) + lane_index() % 4;
#pragma unroll
    for (int j = 0; j < N / 4; j += 4) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = pack(c[4 * (j + i) + 2 * half] * factor, c[4 * (j + i) + 2 * half + 1] * factor);
        transpose_in_quad(pairs);  // which gives each lane one whole chunk
        if (exists) target[j] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}
