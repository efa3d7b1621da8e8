// What the kernels of a Gated DeltaNet layer share. tmcy/backend/deltanet.py defines the mathematics.
#pragma once
#include "common/activations.cuh"
#include "common/layouts.cuh"
#include "common/threads.cuh"

constexpr int DIM = 128;  // of a query, a key and a value
constexpr int TAPS = 4;   // of the convolution
constexpr float L2_EPS = 1e-6f;

enum Kind { QUERY, KEY, VALUE };

INLINE bool is_prefilling(const RecurrentWork& sequence) { return sequence.sample < 0; }

// Writing a state costs as much as reading it. So up to MAX_DEFERRED decoding steps in a row write only their update,
// Sᵀ ← decay Sᵀ + deltas keyᵀ, and whoever reads the state applies those first. That changes no bit.
constexpr int MAX_DEFERRED = 3;

struct alignas(16) DeferredUpdates {
    float keys[MAX_DEFERRED][DIM], deltas[MAX_DEFERRED][DIM], decays[MAX_DEFERRED];
    int counts[2];                   // equal; each block of scan.cu reads and clears its own
    int padding[30 - MAX_DEFERRED];  // to whole lines
};

INLINE float updated(float memory, float decay, float delta, float key) { return fmaf(delta, key, decay * memory); }

// One value head's state. Each keeps its own copy of its query's and key's inputs, so that no two blocks share
// memory that one of them updates.
struct State {
    float memory[DIM][DIM];         // Sᵀ: [value dimension][key dimension]
    Half inputs[3][TAPS - 1][DIM];  // the convolution's latest, by Kind, the oldest first
    DeferredUpdates deferred;
};

static_assert(sizeof(State) == STATE_BYTES);

// The convolution's weights for N adjacent channels.
template <int N>
struct Filters {
    Packed<8> pairs[N / 2];

    INLINE float operator()(int channel, int tap) const { return pairs[channel / 2][channel % 2 * TAPS + tap]; }

    // y = SiLU(the convolution of TAPS consecutive inputs).
    INLINE void apply(const Packed<N>* window, float (&y)[N]) const {
#pragma unroll
        for (int channel = 0; channel < N; ++channel) {
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) sum += (*this)(channel, tap) * window[tap][channel];
            y[channel] = times_sigmoid(sum, sum);
        }
    }
};

// The sum of squares of a head that DIM / N adjacent lanes hold.
template <int N>
INLINE float head_squares(const float (&x)[N]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += x[i] * x[i];
    return sum_over_lanes<DIM / N>(sum);
}

template <int N>
INLINE void scale(float (&x)[N], float factor) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] *= factor;
}

struct Layer {
    const Half* projected;
    Half* out;
    u64 gates;   // the address of a matrix of Halves
    u64 states;  // the address of the blocks, each a State for every value head
    i64 block_stride;
    const int* blocks;
    const RecurrentWork* work;
    const Half* conv;
    const float* a_log;
    const float* dt_bias;
    const float* gamma;
    float eps;
    int key_heads;
    int group;
    int width;        // of a row of `projected`
    int gate_stride;  // between rows of `gates`
    int key;          // from here on, `DeltaNetPlaces`
    int value;
    int z;
    int key_stride;
    int value_stride;
    int a;
    int b_stride;

    INLINE int value_heads() const { return key_heads * group; }

    // The state after `position`, or null if there is none or it is not kept.
    INLINE State* state(const RecurrentWork& sequence, int position, int head) const {
        const int block = position < 0 ? -1 : blocks[sequence.table + position / BLOCK_TOKENS];
        return block < 0 ? nullptr : reinterpret_cast<State*>(states + block * block_stride) + head;
    }

    // Where a value head's query, key or value lies in a token's row, before the convolution.
    INLINE const Half* input(int token, int kind, int head) const {
        const int column = kind == VALUE ? value + head / group * value_stride + head % group * DIM
                                         : (kind == KEY ? key : 0) + head / group * key_stride;
        return projected + i64(token) * width + column;
    }

    INLINE const Half* z_of(int token, int head) const { return input(token, VALUE, head) + (z - value); }

    INLINE Half* output(int token, int head) const { return out + (i64(token) * value_heads() + head) * DIM; }

    // The convolution's channels are all queries, all keys and all values.
    INLINE int first_channel(int kind, int head) const {
        return (kind * key_heads + (kind == VALUE ? head : head / group)) * DIM;
    }

    template <int N>
    INLINE Filters<N> filters(int channel) const {
        Filters<N> filters;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) filters.pairs[i] = load<8>(conv + (channel + 2 * i) * TAPS);
        return filters;
    }

    INLINE float gate(int token, int head, int offset) const {
        const int column = offset + head / group * b_stride + head % group;
        return widen(reinterpret_cast<const u16*>(gates)[i64(token) * gate_stride + column]);
    }

    INLINE float beta(int token, int head) const { return times_sigmoid(1.0f, gate(token, head, 0)); }

    // log₂ of what a token's decay multiplies the state by.
    INLINE float log_decay(int token, int head) const {
        const float x = gate(token, head, a) + dt_bias[head];
        return -LOG2_E * expf(a_log[head]) * (max(x, 0.0f) + log1pf(expf(-fabsf(x))));
    }

    // The norm and gate of a head that DIM / N adjacent lanes hold. `o` still lacks the query's factor 1 / √DIM.
    template <int N>
    INLINE Packed<N> finish(float (&o)[N], Packed<N> z, const float (&weights)[N]) const {
        const float factor = rsqrtf(head_squares(o) / DIM + eps * DIM);
#pragma unroll
        for (int i = 0; i < N; ++i) o[i] = gated(SILU, z[i], o[i] * factor * weights[i]);
        return pack(o);
    }
};
