// What a layer does to scores and outputs besides the softmax: its mask, sinks and gates.
#pragma once
#include "attention/heads.cuh"
#include "attention/softmax.cuh"

// For rows g and g + 8 at `position` and 8 later, against keys from `first_key` on.
INLINE Visible causal_mask(const Layer& layer, int position, int first_key) {
    return {{layer.first_visible(position) - first_key, layer.first_visible(position + 8) - first_key},
            {position - first_key, position + 8 - first_key}};
}

// Whether any of ROWS rows from `position` on misses any of KEYS keys from `first_key` on.
template <int KEYS, int ROWS = 16>
INLINE bool needs_mask(const Layer& layer, int position, int first_key) {
    return first_key + KEYS - 1 > position || first_key < layer.first_visible(position + ROWS - 1);
}

// x ⊙ sigmoid(gates).
template <int N>
INLINE Packed<N> gated(Packed<N> x, Packed<N> gates) {
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = __fdividef(x[i], 1.0f + exp2_fast(-gates[i] * LOG2_E));
    return pack(y);
}

// Writes the finished rows of `work`, which are the warp's first, from dimension `first` on.
template <int N>
INLINE void write_rows(const float (&output)[N], const OnlineSoftmax& softmax, const Layer& layer,
                       const PrefillWork& work, int head, int first) {
    const int own = first + lane_index() % 4 * 8;  // the lane writes every fourth chunk from this dimension on
    const float sink = layer.sinks ? layer.sink(head) : -INF;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = lane_index() / 4 + 8 * half;
        const auto exists = [&](int j) { return row < work.count && !is_padding(own / 8 + j); };
        const Half* gate = layer.gate(work.token + row, head / layer.group, head % layer.group) + own;
        Packed<8> gates[N / 16];
#pragma unroll
        for (int j = 0; GATED && j < N / 4; j += 4)
            if (exists(j)) gates[j / 4] = load<8>(gate + j * 8);
        const float total = sum_over_lanes<4>(softmax.mass[half]) + exp2_fast(sink - softmax.peak[half] * layer.scale);
        const float inverse = __fdividef(1.0f, total);
        uint4* target = reinterpret_cast<uint4*>(layer.output(work.token + row, head) + own);
#pragma unroll
        for (int j = 0; j < N / 4; j += 4) {
            Packed<8> chunk;
            u32(&pairs)[4] = chunk.words;
#pragma unroll
            for (int i = 0; i < 4; ++i)
                pairs[i] = pack(output[4 * (j + i) + 2 * half] * inverse, output[4 * (j + i) + 2 * half + 1] * inverse);
            transpose_in_quad(pairs);  // which gives each lane one whole chunk
            if constexpr (GATED) chunk = gated(chunk, gates[j / 4]);
            if (exists(j)) target[j] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
}
