// Attention over a share of the keys, and how shares merge.
#pragma once
#include "attention/softmax.cuh"

// A record holds one query's unnormalised output, then its peak, its mass and padding.
__device__ constexpr int record_floats(int dimensions) { return dimensions + 8; }

// A thread's part of a record: VECTORS runs of four dimensions, STRIDE apart.
template <int VECTORS, int STRIDE = 0>
struct Partial {
    float4 output[VECTORS] = {};
    float peak = -INF;  // scaled
    float mass = 0;

    template <int DIM>
    INLINE static Partial read(const float* record, int first) {
        const float2 softmax = *reinterpret_cast<const float2*>(record + DIM);
        Partial part = {{}, softmax.x, softmax.y};
#pragma unroll
        for (int i = 0; i < VECTORS; ++i)
            part.output[i] = *reinterpret_cast<const float4*>(record + first + i * STRIDE);
        return part;
    }

    template <int DIM>
    INLINE void write(float* record, int first) const {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) __stcg(reinterpret_cast<float4*>(record + first + i * STRIDE), output[i]);
        if (first == 0) *reinterpret_cast<float2*>(record + DIM) = {peak, mass};
    }

    // Adds N shares, in order.
    template <int N>
    INLINE void merge(const Partial (&parts)[N]) {
        float top = peak;
#pragma unroll
        for (const Partial& part : parts) top = fmaxf(top, part.peak);
        const float shift = top == -INF ? 0 : top;
        Partial sum = {{}, top};
        sum.add(*this, exp2_fast(peak - shift));
#pragma unroll
        for (const Partial& part : parts) sum.add(part, exp2_fast(part.peak - shift));
        *this = sum;
    }

    INLINE void add(const Partial& other, float weight) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float4 x = output[i], y = other.output[i];
            output[i] = {x.x + y.x * weight, x.y + y.y * weight, x.z + y.z * weight, x.w + y.w * weight};
        }
        mass += other.mass * weight;
    }
};

// A warp writes 2 N of the DIM dimensions of its rows' records, from `first` on. `for_record(row, write)` calls
// write(record) if the row has one.
template <int DIM, int N, class ForRecord>
INLINE void write_partials(const float (&output)[N], const OnlineSoftmax& softmax, float scale, int first,
                           ForRecord for_record) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float mass = sum_over_lanes<4>(softmax.mass[half]);
        for_record(lane_index() / 4 + 8 * half, [&](float* record) {
            float2* pairs = reinterpret_cast<float2*>(record);
#pragma unroll
            for (int j = 0; j < N / 4; ++j)
                pairs[first / 2 + 4 * j + lane_index() % 4] = {output[4 * j + 2 * half], output[4 * j + 2 * half + 1]};
            if (lane_index() % 4 == 0 && first == 0) pairs[DIM / 2] = {softmax.peak[half] * scale, mass};
        });
    }
}

// The same for its first `rows` rows, whose records are adjacent.
template <int DIM, int N>
INLINE void stage_partials(const float (&output)[N], const OnlineSoftmax& softmax, float scale, int rows,
                           float* records, int first = 0) {
    write_partials<DIM>(output, softmax, scale, first, [&](int row, auto write) {
        if (row < rows) write(records + row * record_floats(DIM));
    });
}

// Whether this block is the last of its sequence to have written its records.
INLINE bool arrives_last(int* arrivals, int splits) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) last = count_arrival(arrivals, splits) == splits - 1;
    return __syncthreads_or(last);
}
