// For kernels in which a block owns one token's row, and a thread moves eight numbers at a time.
#pragma once
#include "common/copy.cuh"
#include "common/threads.cuh"

// Calls visit(column) for the first of each of this thread's eight columns.
template <class Visit>
INLINE void for_each_chunk(int width, Visit visit) {
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < width; column += blockDim.x * 8) visit(column);
}

INLINE float sum_of_squares(Packed<8> x) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += x[i] * x[i];
    return sum;
}

// An RMS norm. Its γ is the weight plus the offset, or without a weight, the offset alone.
struct RowNorm {
    const Half* gamma;
    float offset;
    float eps;

    INLINE void prefetch(int width) const {
        if (gamma) for_each_chunk(width, [&](int column) { prefetch_line(gamma + column); });
    }

    // Calls emit(column, y) with y = γ ⊙ row / rms(row). The row's second reading comes from L1. A thread reads
    // only its own columns, so `emit` may overwrite the row.
    template <class Emit>
    INLINE void apply(const Half* row, int width, Emit emit) const {
        float squares = 0;
        for_each_chunk(width, [&](int column) { squares += sum_of_squares(load<8>(row + column)); });
        const float scale = rsqrtf(sum_over_block(squares) / width + eps);
        for_each_chunk(width, [&](int column) {
            const Packed<8> x = load<8>(row + column), weight = gamma ? load<8>(gamma + column) : Packed<8>{};
            float y[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) y[i] = x[i] * scale * (weight[i] + offset);
            emit(column, y);
        });
    }
};
