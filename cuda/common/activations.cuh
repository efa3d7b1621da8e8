// The activations of gated FFNs. tmcy/backend/model_ops.py has the same numbers.
#pragma once
#include "common/numeric.cuh"

enum Activation { SILU, GELU_TANH, CLAMPED_SWIGLU };

// x × sigmoid(z)
INLINE float times_sigmoid(float x, float z) { return __fdividef(x, 1.0f + exp2_fast(-z * LOG2_E)); }

// GELU's (1 + tanh z) / 2 is sigmoid(2 z).
INLINE float gated(int activation, float gate, float up) {
    if (activation == GELU_TANH) return times_sigmoid(gate, 1.5957691216f * gate * (1 + 0.044715f * gate * gate)) * up;
    if (activation == CLAMPED_SWIGLU) {
        const float g = gate > 7 ? 7 : gate, u = up > 7 ? 7 : up < -7 ? -7 : up;  // NaN stays NaN
        return times_sigmoid(g, 1.702f * g) * (u + 1);
    }
    return times_sigmoid(gate, gate) * up;
}
