// What happens to a finished tile of y = x Wᵀ, in both GEMM kernels.
//
// A block's tile is ROWS rows of W by TOKENS tokens. Partial sums arrive in shared memory as
// float[TOKENS][PITCH]. A thread owns four adjacent outputs, and the threads that share a token sit
// side by side in a warp.
//
// An RMS norm needs a whole row, which no block has. So it is split between two kernels, using
//     norm(x) Wᵀ = ((γ ⊙ x) Wᵀ) / rms(x).
// The kernel that adds to the residual x also writes γ ⊙ x and each tile's sum of squares; the next
// one multiplies γ ⊙ x by W, adds up those sums and divides.
#pragma once
#include "common/threads.cuh"

enum Mode { STORE, STORE_FLOAT, GATE, ADD };

struct Epilogue {
    void* out;                // [tokens][out_stride]
    const Half* bias;         // one per row of W, or null
    const float* squares;     // [tokens][square_stride] sums of squares of the input, or null if it is normed
    const Half* next_gamma;   // with ADD: γ of the norm that follows, or null
    Half* next_input;         // receives γ ⊙ out
    float* next_squares;      // receives a sum of squares per token and tile
    int mode;
    int tokens;
    int outputs;              // with GATE, W has twice as many rows: the gates, then the ups
    int depth;                // the length of a row of x and of W
    int out_stride;
    int square_count;
    int square_stride;
    float eps;
};

constexpr int PITCH = ROWS + 4;  // puts an accumulator fragment's lanes on 32 different banks

// One warp finds 1 / rms for the tile's tokens.
INLINE void find_token_scales(const Epilogue& e, int first_token, float* scales) {
    constexpr int LANES = TOKENS < 32 ? 32 / TOKENS : 1;  // to a token
    for (int i = lane_index() / LANES; i < TOKENS; i += 32 / LANES) {
        const int token = first_token + i;
        const int count = e.squares && token < e.tokens ? e.square_count : 0;
        float sum = 0;
#pragma unroll 8
        for (int j = lane_index() % LANES * 4; j < count; j += LANES * 4) {
            const float4 s = *reinterpret_cast<const float4*>(e.squares + token * e.square_stride + j);
            sum += s.x + (j + 1 < count ? s.y : 0) + (j + 2 < count ? s.z : 0) + (j + 3 < count ? s.w : 0);
        }
        sum = sum_over_lanes<LANES>(sum);
        if (lane_index() % LANES == 0) scales[i] = e.squares ? rsqrtf(sum / e.depth + e.eps) : 1.0f;
    }
}

// One thread's share of a tile. The block finishes tokens `first`, `first + step`, ... of the tile.
struct TileFinisher {
    const Epilogue& e;
    int tile, first_token, token_count;
    int row;           // in the tile
    int output;        // in `out`
    int token, stride;  // this thread's next token in the tile, and the distance to the one after
    Packed<4> bias = {}, up_bias = {}, gamma = {}, residual = {};

    // Reads constants only, so it may run before the inputs are ready.
    INLINE TileFinisher(const Epilogue& e, int tile, int first_token, int first, int step)
        : e(e), tile(tile), first_token(first_token), token_count(min(TOKENS, e.tokens - first_token)) {
        const int lanes = e.mode == GATE ? ROWS / 8 : ROWS / 4;
        row = threadIdx.x % lanes * 4;
        output = tile * lanes * 4 + row;
        token = first + threadIdx.x / lanes * step;
        stride = blockDim.x / lanes * step;
        if (output >= e.outputs) return;
        if (e.bias) bias = load<4>(e.bias + output);
        if (e.bias && e.mode == GATE) up_bias = load<4>(e.bias + e.outputs + output);
        if (e.next_gamma) gamma = load<4>(e.next_gamma + output);
    }

    INLINE bool owns(int i) const { return i < token_count && output < e.outputs; }
    INLINE i64 offset(int i) const { return i64(first_token + i) * e.out_stride + output; }

    // Residuals are fetched a token ahead, the first of them while the product still runs.
    INLINE void fetch_residual(int i) {
        if (e.mode == ADD && owns(i)) residual = load<4>(static_cast<Half*>(e.out) + offset(i));
    }

    // `total(index)` adds up the partial sums at that float index. Whole warps call this.
    template <class Total>
    INLINE void finish(const float* scales, Total total) {
        for (; __any_sync(ALL_LANES, token < token_count); token += stride) {
            const Packed<4> before = residual;
            fetch_residual(token + stride);
            const float squares = owns(token) ? write(scales[token], before, total) : 0;
            if (!e.next_gamma) continue;
            const float sum = sum_over_lanes<ROWS / 4>(squares);
            if (row == 0 && owns(token)) e.next_squares[(first_token + token) * e.square_stride + tile] = sum;
        }
    }

    // Returns the sum of squares that the next norm needs.
    template <class Total>
    INLINE float write(float scale, Packed<4> before, Total total) const {
        const float4 sum = total(token * PITCH + row);
        float y[4] = {sum.x * scale + bias[0], sum.y * scale + bias[1], sum.z * scale + bias[2], sum.w * scale + bias[3]};
        if (e.mode == STORE_FLOAT) {
            *reinterpret_cast<float4*>(static_cast<float*>(e.out) + offset(token)) = {y[0], y[1], y[2], y[3]};
            return 0;
        }
        if (e.mode == GATE) {
            const float4 up_sum = total(token * PITCH + ROWS / 2 + row);
            const float up[4] = {up_sum.x, up_sum.y, up_sum.z, up_sum.w};
            for (int i = 0; i < 4; ++i) y[i] = silu(y[i]) * (up[i] * scale + up_bias[i]);
        }
        if (e.mode == ADD)
            for (int i = 0; i < 4; ++i) y[i] += before[i];
        const Packed<4> rounded = pack(y);
        store(static_cast<Half*>(e.out) + offset(token), rounded);
        if (!e.next_gamma) return 0;

        float squares = 0;
        for (int i = 0; i < 4; ++i) squares += rounded[i] * rounded[i], y[i] = rounded[i] * gamma[i];
        store(e.next_input + offset(token), pack(y));
        return squares;
    }
};

// Writes a warp's accumulators, 16 rows by TOKENS tokens, where TileFinisher expects them.
INLINE void stage_sums(float* partial, int first_row, const float (&sums)[TOKENS / 2]) {
    float* corner = partial + lane_index() % 4 * 2 * PITCH + first_row + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) corner[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = sums[i];
}

INLINE void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }
