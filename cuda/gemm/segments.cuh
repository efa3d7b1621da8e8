// The order of an INVARIANT product's sums on Hopper, which no tiling changes.
//
// The inputs are cut into segments, as many as the matrix's shape says. The tensor cores sum each segment from zero,
// 16 inputs at a time, and the segments' sums are added in order. A cluster's splits take a segment each, or one
// block takes them all, which are then BLOCK_SEGMENTS.
#pragma once
#include "common/copy.cuh"
#include "common/local.cuh"

constexpr int GRAIN_SLABS = 4;  // segments start on multiples of the longest step

// A segment's first step along k.
INLINE int segment_start(int segment, int segments, int depth) {
    const int slabs = depth / SLAB_WIDTH;
    return min(ceil_div(slabs, GRAIN_SLABS) * segment / segments * (GRAIN_SLABS / SLABS), ceil_div(slabs, SLABS));
}

// The total of a block's earlier segments.
template <int N>
struct EarlierSegments {
    Local<float4[N / 4]> totals;

    INLINE void add_to(float (&sums)[N]) {
        const float4* earlier = totals.get();
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const float4 total = earlier[i / 4];
            sums[i] += total.x, sums[i + 1] += total.y, sums[i + 2] += total.z, sums[i + 3] += total.w;
        }
    }

    // The sums start again from zero.
    INLINE void take(float (&sums)[N]) {
        float4* earlier = totals.get();
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            earlier[i / 4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0;
        }
    }
};
