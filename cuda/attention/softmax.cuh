// The online softmax of flash attention, for a warp's 16 query rows.
//
// Scores and outputs are mma.cuh's C fragments side by side: element i belongs to row
// g + 8 (i / 2 % 2) and column 8 (i / 4) + 2t + i % 2. So a lane has a part of two rows, and the
// four lanes of a quad have the whole of them.
#pragma once
#include "attention/heads.cuh"

// The keys that a lane's two rows may see, as columns of the current scores: first ≤ column ≤ last.
struct Visible {
    int first[2], last[2];
};

// For rows g and g + 8 at `position` and 8 later, against keys from `first_key` on.
INLINE Visible causal_mask(const Layer& layer, int position, int first_key) {
    return {{layer.first_visible(position) - first_key, layer.first_visible(position + 8) - first_key},
            {position - first_key, position + 8 - first_key}};
}

// Replaces hidden scores, rather than adding to them, since they may be NaN.
template <int N>
INLINE void hide(float (&scores)[N], Visible visible) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const int row = i / 2 % 2, column = i / 4 * 8 + i % 2, own = lane_index() % 4 * 2;
        if (column < visible.first[row] - own || column > visible.last[row] - own) scores[i] = -INF;
    }
}

// x ⊙ sigmoid(gates).
template <int N>
INLINE Packed<N> gated(Packed<N> x, Packed<N> gates) {
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = __fdividef(x[i], 1.0f + exp2_fast(-gates[i] * LOG2_E));
    return pack(y);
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

    // Writes the finished rows of `work`, which are the warp's first, from dimension `first` on.
    template <int N>
    INLINE void write(const float (&output)[N], const Layer& layer, const PrefillWork& work, int head,
                      int first) const {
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
            const float total = sum_over_lanes<4>(mass[half]) + exp2_fast(sink - peak[half] * layer.scale);
            const float inverse = __fdividef(1.0f, total);
            uint4* target = reinterpret_cast<uint4*>(layer.output(work.token + row, head) + own);
#pragma unroll
            for (int j = 0; j < N / 4; j += 4) {
                Packed<8> chunk;
                u32(&pairs)[4] = chunk.words;
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    pairs[i] =
                        pack(output[4 * (j + i) + 2 * half] * inverse, output[4 * (j + i) + 2 * half + 1] * inverse);
                transpose_in_quad(pairs);  // which gives each lane one whole chunk
                if constexpr (GATED) chunk = gated(chunk, gates[j / 4]);
                if (exists(j)) target[j] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            }
        }
    }
};

// Two C fragments of weights, 16 keys wide, are one A fragment: no lane needs another's.
template <int N>
INLINE void as_operands(u32 (&operands)[N / 8][4], const float (&weights)[N]) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) operands[i / 4][i % 4] = pack_operands(weights[2 * i], weights[2 * i + 1]);
}
