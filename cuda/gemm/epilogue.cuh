// What happens to a finished tile of y = x Wᵀ, in both GEMM kernels.
//
// A block's tile is BLOCK_N rows of W by BLOCK_M tokens. Partial sums arrive in shared memory as
// float[BLOCK_M][PITCH]. A thread owns four adjacent outputs, and the threads that share a token sit
// side by side in a warp.
//
// An RMS norm needs a whole row, which no block has. So it is split between two kernels, using
//     norm(x) Wᵀ = ((c γ ⊙ x) Wᵀ) / (c rms(x)).
// The kernel that adds to the residual x also writes c γ ⊙ x and each tile's sum of c² (x² + eps); the
// next one multiplies the first by W, adds up the sums and divides. The constant c keeps |c γ| at most
// 1, so that float16 overflows no sooner than x itself does.
#pragma once
#include "common/activations.cuh"
#include "common/copy.cuh"
#include "common/layouts.cuh"
#include "common/threads.cuh"

enum Mode { STORE, STORE_FLOAT, GATE, ADD };

struct Epilogue {
    void* out;               // [tokens][out_stride]
    const Half* bias;        // one per row of W, or null
    const Half* addend;      // [tokens][addend_stride], one per row of W and token, or null
    const float* squares;    // [tokens][square_stride] sums of squares of the input, or null if it is normed
    const Half* next_gamma;  // with ADD: the weight of the norm that follows, or null
    Half* next_input;        // receives c γ ⊙ out
    float* next_squares;     // receives a sum of squares per token and tile
    int mode;
    int tokens;
    int outputs;  // with GATE, W has twice as many rows: the gates, then the ups
    int depth;    // the length of a row of x and of W
    int out_stride;
    int addend_stride;
    int square_count;
    int square_stride;
    float next_eps;
    float next_offset;   // γ less `next_gamma`
    float branch_scale;  // with ADD: multiplies y
};

INLINE TokenTile token_tile(const Epilogue& e, const TokenTile* list, int index) {
    return list ? list[index] : TokenTile{0, index * BLOCK_M, min(BLOCK_M, e.tokens - index * BLOCK_M)};
}

// The outputs that one sum of squares covers. With INVARIANT they are those of the kernel's shortest tile.
constexpr int SQUARE_WIDTH = !INVARIANT ? BLOCK_N : HOPPER ? 64 : 32;

constexpr int PITCH = BLOCK_N + 4;  // puts an accumulator fragment's lanes on 32 different banks

// One warp finds c, a power of two. It reads constants only.
INLINE float find_damping(const Epilogue& e) {
    if (BFLOAT16 || !e.next_gamma) return 1;
    u32 largest = 0x0400;  // as bits, which order like the sizes: the smallest normal number
#pragma unroll 4
    for (int i = lane_index() * 8; i < e.outputs; i += 32 * 8)
        for (const u32 pair : load<8>(e.next_gamma + i).words)
            largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
    const float bound = widen(u16(__reduce_max_sync(ALL_LANES, largest))) + e.next_offset;
    return exp2f(126 - int(__float_as_uint(bound) >> 23));
}

// A lane's share of a token's sums of squares, such that the total over its LANES lanes is what four lanes would get.
template <int LANES>
INLINE float invariant_share(const float* squares, int count) {
    float sums[4 / LANES] = {};
#pragma unroll 4
    for (int first = lane_index() % LANES * 4; first < count; first += 16)
#pragma unroll
        for (int i = 0; i < 4 / LANES; ++i) {
            const int j = first + i * LANES * 4;
            const float4 s = j < count ? *reinterpret_cast<const float4*>(squares + j) : float4{};
            sums[i] += sum_of_first(s, count - j);
        }
    if constexpr (LANES == 1) return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    else if constexpr (LANES == 2) return sums[0] + sums[1];
    else return sums[0];
}

// One warp finds each token's factor: 1 / (c rms) to end a norm, else `damping`, which is c or 1.
INLINE void find_token_scales(const Epilogue& e, const TokenTile& tile, float damping, float* scales) {
    constexpr int LANES = BLOCK_M < 32 ? 32 / BLOCK_M : 1;  // to a token
    for (int i = lane_index() / LANES; i < BLOCK_M; i += 32 / LANES) {
        const int token = tile.first + i;
        const int count = e.squares && i < tile.count ? e.square_count : 0;
        float sum = INVARIANT ? invariant_share<LANES>(e.squares + token * e.square_stride, count) : 0;
#pragma unroll 8
        for (int j = lane_index() % LANES * 4; !INVARIANT && j < count; j += LANES * 4) {
            const float4 s = *reinterpret_cast<const float4*>(e.squares + token * e.square_stride + j);
            sum += sum_of_first(s, count - j);
        }
        sum = sum_over_lanes<LANES>(sum);
        if (lane_index() % LANES == 0) scales[i] = e.squares ? rsqrtf(sum / e.depth) : damping;
    }
}

// N values, or `count` and then zeros. Logits may end in the middle of a thread's four.
template <int N>
INLINE Packed<N> load_first(const Half* source, int count) {
    if (count >= N) return load<N>(source);
    Packed<N> packed = {};
#pragma unroll
    for (int i = 0; i < N - 1; ++i)
        if (i < count) packed.words[i / 2] |= u32(source[i].bits) << (i % 2 * 16);
    return packed;
}

// Tokens that a thread finishes together. A block has few warps, so latencies must overlap within each.
constexpr int BATCH = BLOCK_M >= 64 ? 4 : BLOCK_M >= 32 ? 2 : 1;

// One thread's share of a tile. Only with ADDENDS may the epilogue have an addend.
struct TileFinisher {
    const Epilogue& e;
    int tile, tile_token;  // the tile's number along the rows, and its first token
    int row, output;       // this thread's first, in the tile and in `out`
    int token, end;        // this thread's next batch in the tile, and the end of the block's tokens
    int stride;            // from one of its batches to the next
    Packed<4> bias = {}, up_bias = {}, gamma = {}, residuals[BATCH] = {}, addends[BATCH], up_addends[BATCH];

    // The block is `part` of the `parts` that share the tile's tokens.
    INLINE TileFinisher(const Epilogue& e, int tile, const TokenTile& tokens, int part, int parts)
        : e(e), tile(tile), tile_token(tokens.first) {
        const int lanes = e.mode == GATE ? BLOCK_N / 8 : BLOCK_N / 4;
        row = threadIdx.x % lanes * 4;
        output = tile * lanes * 4 + row;
        token = tokens.count * part / parts + threadIdx.x / lanes * BATCH;
        end = output < e.outputs ? tokens.count * (part + 1) / parts : 0;
        stride = blockDim.x / lanes * BATCH;
    }

    // These two may run before the inputs are ready. The first takes no registers. `part` is RowTile::first_part.
    INLINE void prefetch_constants(int part) const {
        if (e.bias && output < e.outputs) prefetch_line(e.bias + part * e.outputs + output);
        if (e.next_gamma && output < e.outputs) prefetch_line(e.next_gamma + output);
    }

    INLINE void fetch_constants(int part) {
        if (output >= e.outputs) return;
        if (e.bias) bias = load_first<4>(e.bias + part * e.outputs + output, e.outputs - output);
        if (e.bias && e.mode == GATE) up_bias = load<4>(e.bias + (part + 1) * e.outputs + output);
        if (e.next_gamma) gamma = load<4>(e.next_gamma + output);
    }

    template <class T>
    INLINE T* element(void* array, int token) const {
        return static_cast<T*>(array) + i64(tile_token + token) * e.out_stride + output;
    }

    // Residuals are fetched a batch ahead, the first of them while the product still runs.
    INLINE void fetch_residuals(int first) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (e.mode == ADD && first + i < end) residuals[i] = load<4>(element<Half>(e.out, first + i));
    }

    // And so are addends. Only once they are written.
    INLINE void fetch_addends(int first) {
        if (!ADDENDS || !e.addend) return;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const Half* addend = e.addend + i64(tile_token + first + i) * e.addend_stride + output;
            if (first + i < end) addends[i] = load<4>(addend);
            if (first + i < end && e.mode == GATE) up_addends[i] = load<4>(addend + e.outputs);
        }
    }

    // `gather(sums, index, tokens)` adds up the partial sums of a batch, from that float index on, of
    // which only the first `tokens` exist. Whole warps call this.
    template <class Gather>
    INLINE void finish(const float* scales, Gather gather) {
        if (e.mode == STORE) finish_as<STORE>(scales, gather);
        else if (e.mode == STORE_FLOAT) finish_as<STORE_FLOAT>(scales, gather);
        else if (e.mode == GATE) finish_as<GATE>(scales, gather);
        else finish_as<ADD>(scales, gather);
    }

    // The addend enters before the token's scale, so that the rest is the same without one.
    template <Mode MODE>
    INLINE void start_from_addend(float (&sums)[BATCH][4], float (&ups)[BATCH][4], const float* scales) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const float inverse = MODE == ADD ? 1 : __fdividef(1, scales[min(token + i, BLOCK_M - 1)]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                sums[i][j] = addends[i][j] * inverse;
                if (MODE == GATE) ups[i][j] = up_addends[i][j] * inverse;
            }
        }
        fetch_addends(token + stride);
    }

    template <Mode MODE, class Gather>
    INLINE void finish_as(const float* scales, Gather gather) {
        for (; __any_sync(ALL_LANES, token < end); token += stride) {
            float sums[BATCH][4] = {}, ups[BATCH][4] = {}, y[BATCH][4];
            if (ADDENDS && e.addend) start_from_addend<MODE>(sums, ups, scales);
            gather(sums, token * PITCH + row, end - token);
            if (MODE == GATE) gather(ups, token * PITCH + BLOCK_N / 2 + row, end - token);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const float scale = MODE == ADD ? 1 : scales[min(token + i, BLOCK_M - 1)];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    y[i][j] = sums[i][j] * scale + bias[j];
                    if (MODE == GATE) y[i][j] = gated(ACTIVATION, y[i][j], ups[i][j] * scale + up_bias[j]);
                    if (MODE == ADD) y[i][j] = y[i][j] * e.branch_scale + residuals[i][j];
                }
            }
            if (MODE == ADD) fetch_residuals(token + stride);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (token + i >= end) continue;
                if (MODE == STORE_FLOAT)
                    *reinterpret_cast<float4*>(element<float>(e.out, token + i)) = {y[i][0], y[i][1], y[i][2], y[i][3]};
                else store(element<Half>(e.out, token + i), pack(y[i]));
            }
            if (MODE == ADD && e.next_gamma) begin_norm(y, scales[0]);
        }
    }

    INLINE void begin_norm(float (&y)[BATCH][4], float damping) const {
        float squares[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const Packed<4> x = pack(y[i]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                squares[i] += x[j] * x[j] + e.next_eps;
                y[i][j] = x[j] * (damping * (gamma[j] + e.next_offset));
            }
            squares[i] = sum_over_lanes<SQUARE_WIDTH / 4>(token + i < end ? squares[i] : 0);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (token + i >= end) continue;
            store(element<Half>(e.next_input, token + i), pack(y[i]));
            const int column = INVARIANT ? output / SQUARE_WIDTH : tile;
            if (INVARIANT ? row % SQUARE_WIDTH == 0 : row == 0)
                e.next_squares[(tile_token + token + i) * e.square_stride + column] = squares[i] * damping * damping;
        }
    }
};

// Writes a warp's accumulators, 16 rows by BLOCK_M tokens, where TileFinisher expects them.
INLINE void stage_sums(float* partial, int first_row, const float (&sums)[BLOCK_M / 2]) {
    float* corner = partial + lane_index() % 4 * 2 * PITCH + first_row + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < BLOCK_M / 2; ++i) corner[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = sums[i];
}

INLINE void add(float (&sum)[4], float4 part) {
    sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
}

// Gathers from one tile of partial sums in this block's memory.
INLINE void add_partials(float (&sums)[BATCH][4], const float* first, int tokens) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
        if (i < tokens) add(sums[i], *reinterpret_cast<const float4*>(first + i * PITCH));
}

// The same from `tiles` such tiles in a row, in any memory, with several reads in flight.
INLINE void gather_partials(float (&sums)[BATCH][4], const float* first, int tiles, int tokens) {
    constexpr int AT_ONCE = 8 / BATCH;
#pragma unroll 1
    for (int done = 0; done < tiles; done += AT_ONCE) {
        float4 parts[AT_ONCE][BATCH] = {};
#pragma unroll
        for (int tile = 0; tile < AT_ONCE; ++tile)
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (done + tile < tiles && i < tokens)
                    parts[tile][i] = *reinterpret_cast<const float4*>(first + ((done + tile) * BLOCK_M + i) * PITCH);
#pragma unroll
        for (int tile = 0; tile < AT_ONCE; ++tile)
#pragma unroll
            for (int i = 0; i < BATCH; ++i) add(sums[i], parts[tile][i]);
    }
}
