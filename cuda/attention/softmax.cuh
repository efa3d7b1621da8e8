// The online softmax of flash attention, for a warp's 16 query rows.
//
// Scores and outputs are mma.cuh's C fragments side by side: element i belongs to row
// g + 8 (i / 2 % 2) and column 8 (i / 4) + 2t + i % 2. So a lane has a part of two rows, and the
// four lanes of a quad have the whole of them.
#pragma once
#include "common/threads.cuh"

// The keys that a lane's two rows may see, as columns of the current scores: first ≤ column ≤ last.
struct Visible {
    int first[2], last[2];
};

// Replaces hidden scores, rather than adding to them, since they may be NaN.
template <int N>
INLINE void hide(float (&scores)[N], Visible visible) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const int row = i / 2 % 2, column = i / 4 * 8 + i % 2, own = lane_index() % 4 * 2;
        if (column < visible.first[row] - own || column > visible.last[row] - own) scores[i] = -INF;
    }
}

// Completes scores of which each slice of a head has one term. WARPS warps call this, and `meet` is their barrier.
// Each slice has a run of `thread`s. All slices add in the same order, so they get the same weights.
template <int WARPS, int SLICES, int N, class Meet>
INLINE void sum_over_slices(float (&scores)[N], float4* exchange, u32 thread, Meet meet) {
    constexpr int THREADS = WARPS * 32, SLICE_THREADS = THREADS / SLICES;
    meet();
#pragma unroll
    for (int i = 0; i < N; i += 4)
        exchange[i / 4 * THREADS + thread] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    meet();
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        float4 sum = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            const float4 part = exchange[i / 4 * THREADS + slice * SLICE_THREADS + thread % SLICE_THREADS];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
    }
}

// The same where those warps are the whole block.
template <int WARPS, int SLICES, int N>
INLINE void sum_over_slices(float (&scores)[N], float4* exchange) {
    sum_over_slices<WARPS, SLICES>(scores, exchange, threadIdx.x, [] { __syncthreads(); });
}

struct OnlineSoftmax {
    float peak[2] = {-INF, -INF};  // the largest score so far
    float mass[2] = {0, 0};        // this lane's part of Σ 2^((score - peak) × scale)
    float decay[2];                // what the latest scores did to the weights before them

    // Turns scores into weights relative to the new peak.
    template <int N>
    INLINE void absorb(float (&scores)[N], float scale) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float top = peak[row];
#pragma unroll
            for (int i = 2 * row; i < N; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
            top = max_over_lanes<4>(top);
            const float shift = top == -INF ? 0 : top * scale;  // a row may have seen nothing yet
            decay[row] = exp2_fast(peak[row] * scale - shift);
            peak[row] = top;
            mass[row] *= decay[row];
#pragma unroll
            for (int i = 2 * row; i < N; i += 4) {
                scores[i] = exp2_fast(scores[i] * scale - shift);
                scores[i + 1] = exp2_fast(scores[i + 1] * scale - shift);
                mass[row] += scores[i] + scores[i + 1];
            }
        }
    }

    template <int N>
    INLINE void rescale(float (&output)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) output[i] *= decay[i / 2 % 2];
    }
};

// Two C fragments of weights, 16 keys wide, are one A fragment: no lane needs another's.
template <int N>
INLINE void as_operands(u32 (&operands)[N / 8][4], const float (&weights)[N]) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) operands[i / 4][i % 4] = pack_operands(weights[2 * i], weights[2 * i + 1]);
}
