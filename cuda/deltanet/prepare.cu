// The part of a chunk's work that does not depend on the state: the convolution, the factors, T and P.
//
// Grid: (key heads, chunks). A block convolves the key head's query and key, and multiplies them on the tensor cores.
// It then takes that head's value heads two at a time, with 64 threads each.
#include "deltanet/chunks.cuh"

constexpr int THREADS = 128;
constexpr int RUN = CHUNK / (THREADS / 16);  // the tokens that a thread convolves

struct Shared {
    u8 tiles[2][2 * SLAB_BYTES];  // Q and K
    union {
        Packed<8> remainders[RUN][THREADS];  // what rounding took from each thread's queries
        float dots[CHUNK][CHUNK + 4];        // [i][j]: kᵢ·kⱼ for j < i, otherwise kᵢ·qⱼ
    };
    float own_dots[CHUNK];  // kᵢ·qᵢ
    float beta[2][CHUNK];
    float log_decay[2][CHUNK];  // log₂ γ
};

// Calls emit(i, y) for tokens i of the chunk, past its end too. Sixteen adjacent threads share a run of tokens, and y
// is a thread's eight channels.
template <class Emit>
INLINE void convolve(const Layer& layer, const RecurrentWork& sequence, Chunk chunk, int kind, int head, Emit emit) {
    const int first = threadIdx.x / 16 * RUN, column = threadIdx.x % 16 * 8;
    const int oldest = chunk.token + first - (TAPS - 1);
    const State* state = oldest < sequence.token ? layer.state(sequence, sequence.position - 1, head) : nullptr;
    const Half* source = layer.input(oldest, kind, head) + column;
    Packed<8> inputs[RUN + TAPS - 1] = {};
#pragma unroll
    for (int i = 0; i < RUN + TAPS - 1; ++i) {
        const int age = sequence.token - (oldest + i);
        if (i < TAPS - 1 && age > 0) {
            if (state) inputs[i] = load<8>(state->inputs[kind][TAPS - 1 - age] + column);
        } else if (oldest + i < chunk.token + chunk.count) {
            inputs[i] = load<8>(source + i * layer.width);
        }
    }
    const Filters<8> filters = layer.filters<8>(layer.first_channel(kind, head) + column);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        float y[8];
        filters.apply(inputs + i, y);
        emit(first + i, y);
    }
}

// A head that forgets at once outputs little but (kᵢ·qᵢ) uᵢ, and that product may be smaller than the error of rounding
// the two. So it is taken apart from the others, as exactly as in decoding.
INLINE void keep_remainder(Shared& shared, int i, float (&query)[8], Packed<8> rounded) {
#pragma unroll
    for (int e = 0; e < 8; ++e) query[e] -= rounded[e];
    shared.remainders[i % RUN][threadIdx.x] = pack(query);
}

INLINE void find_own_dot(Shared& shared, int i, const float (&key)[8], Packed<8> query) {
    const Packed<8> remainder = shared.remainders[i % RUN][threadIdx.x];
    float dot = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) dot += key[e] * (query[e] + remainder[e]);
    dot = sum_over_lanes<16>(dot);
    if (threadIdx.x % 16 == 0) shared.own_dots[i] = dot;
}

// Warp w computes rows 16w .. 16w + 15 of `dots`.
INLINE void multiply_keys(Shared& shared) {
    const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4;
    const u32 queries = shared_address(shared.tiles[QUERY]), keys = shared_address(shared.tiles[KEY]);
    float with_keys[CHUNK / 2] = {}, with_queries[CHUNK / 2] = {};
#pragma unroll
    for (int d = 0; d < DIM / 16; ++d) {
        u32 b[4];
        load_matrices(b, block_address(keys, warp, d));
        const u32 a[4] = {b[0], b[2], b[1], b[3]};
#pragma unroll
        for (int n = 0; n < CHUNK / 16; ++n) {
            if (n <= warp) load_matrices(b, block_address(keys, n, d)), times_transposed(with_keys + 8 * n, a, b);
            if (n >= warp) load_matrices(b, block_address(queries, n, d)), times_transposed(with_queries + 8 * n, a, b);
        }
    }
#pragma unroll
    for (int e = 0; e < CHUNK / 2; ++e) {
        const int i = 16 * warp + g + e / 2 % 2 * 8, j = e / 4 * 8 + 2 * t + e % 2;
        shared.dots[i][j] = j < i ? with_keys[e] : j > i ? with_queries[e] : shared.own_dots[i];
    }
}

// One warp's work: a lane has two adjacent tokens. Past the chunk's end, β is 0 and nothing decays.
INLINE void compute_factors(const Prefill& args, Chunk chunk, int head, float* betas, float* log_decays) {
    const int first = 2 * lane_index();
    float beta[2] = {}, own[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i)
        if (first + i < chunk.count) {
            beta[i] = args.layer.beta(chunk.token + first + i, head);
            own[i] = args.layer.log_decay(chunk.token + first + i, head);
        }
    float sum = own[0] + own[1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane_index() >= distance) sum += earlier;
    }
    const float sums[2] = {sum - own[1], sum}, total = __shfl_sync(ALL_LANES, sum, 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        betas[first + i] = beta[i], log_decays[first + i] = sums[i];
        const float entering = exp2_fast(sums[i]);
        if (first + i < chunk.count)
            *args.factors_at(chunk.token + first + i, head) = {beta[i] * entering, entering, exp2_fast(total - sums[i]),
                                                               exp2_fast(total)};
    }
}

// Finds column j of (I + β tril(K Kᵀ, −1))⁻¹ by forward substitution in float32, and writes row j of the triangles.
INLINE void solve(const Shared& shared, const float* beta, const float* log_decay, int j, Half* out) {
    float column[CHUNK];
#pragma unroll
    for (int eighth = 0; eighth < CHUNK; eighth += 8) {
        float y[8];
#pragma unroll
        for (int i = eighth; i < eighth + 8; ++i) {
            float sums[2] = {};
#pragma unroll
            for (int m = 0; m < i; m += 4) {
                const float4 quad = *reinterpret_cast<const float4*>(&shared.dots[i][m]);
                const float dots[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
                for (int e = 0; e < 4; ++e)
                    if (m + e < i) sums[e % 2] += dots[e] * column[m + e];
            }
            column[i] = i == j ? 1.0f : -beta[i] * (sums[0] + sums[1]);
            y[i - eighth] = (i <= j ? shared.dots[i][j] : column[i]) * exp2_fast(-fabsf(log_decay[i] - log_decay[j]));
        }
        store(out + eighth, pack(y));
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 4) void deltanet_prepare(const __grid_constant__ Prefill args) {
    Shared& shared = *reinterpret_cast<Shared*>(tile_memory());
    const Layer& layer = args.layer;
    RecurrentWork sequence;
    const Chunk chunk = args.find_chunk(blockIdx.y, sequence);
    take_turn();
    if (chunk.count <= 0) return;
    const int first_head = blockIdx.x * layer.group, column = threadIdx.x % 16 * 8;
    const auto own_chunk = [&](int kind, int i) -> Packed<8>& {
        return *reinterpret_cast<Packed<8>*>(shared.tiles[kind] + tile_offset(i, column / 8, CHUNK));
    };

#pragma unroll 1
    for (int kind = QUERY; kind <= KEY; ++kind)
        convolve(layer, sequence, chunk, kind, first_head, [&](int i, float (&y)[8]) {
            scale(y, rsqrtf(head_squares(y) + L2_EPS));
            const Packed<8> packed = pack(y);
            own_chunk(kind, i) = packed;
            if (i < chunk.count) store(args.convolved_at(chunk.token + i, kind, first_head) + column, packed);
            if (kind == QUERY) keep_remainder(shared, i, y, packed);
            else find_own_dot(shared, i, y, own_chunk(QUERY, i));
        });
    __syncthreads();
    multiply_keys(shared);

    for (int pair = first_head; pair < first_head + layer.group; pair += 2) {
        const int heads = min(2, first_head + layer.group - pair), warp = warp_index();
        if (warp < heads) compute_factors(args, chunk, pair + warp, shared.beta[warp], shared.log_decay[warp]);
        __syncthreads();
#pragma unroll 1
        for (int h = 0; h < heads; ++h)
            convolve(layer, sequence, chunk, VALUE, pair + h, [&](int i, float (&y)[8]) {
                scale(y, shared.beta[h][i]);
                if (i < chunk.count) store(args.convolved_at(chunk.token + i, VALUE, pair + h) + column, pack(y));
            });
        const int h = threadIdx.x / CHUNK, j = threadIdx.x % CHUNK;
        if (h < heads && j < chunk.count)
            solve(shared, shared.beta[h], shared.log_decay[h], j, args.triangle_at(chunk.token + j, pair + h));
        __syncthreads();
    }
}

static_assert(sizeof(Shared) + 1024 == SHARED_BYTES);
