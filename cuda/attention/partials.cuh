// Attention over a share of the keys, and how shares merge.
#pragma once
#include "attention/softmax.cuh"

// A record holds one query's unnormalised output, then its peak, its mass and padding.
__device__ constexpr int record_floats(int dimensions) { return dimensions + 8; }

// Four dimensions of a record.
struct Partial {
    float4 output = {};
    float peak = -INF;  // scaled
    float mass = 0;

    template <int DIM>
    INLINE static Partial read(const float* record, int first) {
        const float2 softmax = *reinterpret_cast<const float2*>(record + DIM);
        return {*reinterpret_cast<const float4*>(record + first), softmax.x, softmax.y};
    }

    template <int DIM>
    INLINE void write(float* record, int first) const {
        *reinterpret_cast<float4*>(record + first) = output;
        if (first == 0) *reinterpret_cast<float2*>(record + DIM) = {peak, mass};
    }

    INLINE void merge(const Partial& other) {
        const float top = fmaxf(peak, other.peak), shift = top == -INF ? 0 : top;
        const float a = exp2_fast(peak - shift), b = exp2_fast(other.peak - shift);
        output = {output.x * a + other.output.x * b, output.y * a + other.output.y * b,
                  output.z * a + other.output.z * b, output.w * a + other.output.w * b};
        mass = mass * a + other.mass * b;
        peak = top;
    }

    // Writes dimensions `first` .. `first` + 3 of the output, once every share has been merged.
    INLINE void finish(const Layer& layer, int token, int kv_head, int member, int first) const {
        const int head = kv_head * layer.group + member;
        const float inverse = __fdividef(1.0f, layer.sinks ? mass + exp2_fast(layer.sink(head) - peak) : mass);
        Packed<4> y = pack({output.x * inverse, output.y * inverse, output.z * inverse, output.w * inverse});
        if constexpr (GATED) y = gated(y, load<4>(layer.gate(token, kv_head, member) + first));
        store(layer.output(token, head) + first, y);
    }
};

// A warp writes the records of its first `rows` rows, each of 2 N dimensions.
template <int N>
INLINE void stage_partials(const float (&output)[N], const OnlineSoftmax& softmax, float scale, int rows,
                           float* records) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = lane_index() / 4 + 8 * half;
        const float mass = sum_over_lanes<4>(softmax.mass[half]);
        if (row >= rows) continue;
        float2* record = reinterpret_cast<float2*>(records + row * record_floats(2 * N));
#pragma unroll
        for (int j = 0; j < N / 4; ++j)
            record[4 * j + lane_index() % 4] = {output[4 * j + 2 * half], output[4 * j + 2 * half + 1]};
        if (lane_index() % 4 == 0) record[N] = {softmax.peak[half] * scale, mass};
    }
}

// Whether this block is the last of its sequence to have written its records.
INLINE bool arrives_last(int* arrivals, int splits) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) last = count_arrival(arrivals, splits) == splits - 1;
    return __syncthreads_or(last);
}
