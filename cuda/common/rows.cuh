// For kernels in which a block owns one token's row, and a thread moves eight numbers at a time.
#pragma once
#include "common/copy.cuh"
#include "common/threads.cuh"

// Calls visit(column) for the first of each of this thread's eight columns.
template <int UNROLLED = 1, class Visit>
INLINE void for_each_chunk(int width, Visit visit) {
#pragma unroll UNROLLED
    for (int column = threadIdx.x * 8; column < width; column += blockDim.x * 8) visit(column);
}

INLINE float sum_of_squares(Packed<8> x) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += x[i] * x[i];
    return sum;
}

// A row whose first chunk in each thread is read at once, and then stays in registers. Most rows have no other
// chunks. So a kernel that starts by holding all its rows waits for memory once, which takes microseconds
// while the next product fetches its weights.
struct HeldRow {
    const Half* values;  // null stands for zeros
    Packed<8> first = {};

    INLINE HeldRow(const Half* values, int width) : values(values) {
        if (values && threadIdx.x * 8 < width) first = load<8>(values + threadIdx.x * 8);
    }

    INLINE Packed<8> operator[](int column) const {
        return column == threadIdx.x * 8 || !values ? first : load<8>(values + column);
    }

    INLINE void write(int column, Packed<8> chunk) {
        if (column == threadIdx.x * 8) first = chunk;
        store(const_cast<Half*>(values) + column, chunk);
    }
};

// An RMS norm. Its γ is the weight plus the offset, or without a weight, the offset alone.
struct RowNorm {
    const Half* gamma;
    float offset;
    float eps;
};

// A norm with its weight at hand. It may be made before the inputs are ready.
struct HeldNorm {
    HeldRow gamma;
    float offset, eps;
    int width;

    INLINE HeldNorm(const RowNorm& norm, int width)
        : gamma(norm.gamma, width), offset(norm.offset), eps(norm.eps), width(width) {}

    // Calls emit(column, y) with y = γ ⊙ row / rms(row). A thread reads only its own columns, so `emit` may
    // overwrite the row.
    template <class Emit>
    INLINE void apply(const HeldRow& row, Emit emit) const {
        float squares = 0;
        for_each_chunk(width, [&](int column) { squares += sum_of_squares(row[column]); });
        const float scale = rsqrtf(sum_over_block(squares) / width + eps);
        for_each_chunk(width, [&](int column) {
            const Packed<8> x = row[column], weight = gamma[column];
            float y[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) y[i] = x[i] * scale * (weight[i] + offset);
            emit(column, y);
        });
    }
};
