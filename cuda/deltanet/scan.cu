// Carries the state through a sequence's chunks, and then norms the outputs.
//
// Everything here is transposed: rows are value dimensions, which do not interact. A warp keeps 16 rows of Sᵀ in its
// accumulators, and each product's result is the next one's A operand, so only the chunk's own matrices pass through
// shared memory. A block is four warps, or half a head. On Hopper the three products with Sᵀ use wgmma.
//
// Grid: (2, value heads, sequences).
#include "deltanet/chunks.cuh"
#if HOPPER
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#endif

constexpr int THREADS = 128, BLOCK_ROWS = 64;
constexpr int TOKEN_BLOCKS = CHUNK / 16, KEY_BLOCKS = DIM / 16;

struct Stage {
    u8 queries[2 * SLAB_BYTES], keys[2 * SLAB_BYTES], values[SLAB_BYTES], triangles[SLAB_BYTES];
    Factors factors[CHUNK];

    // The factors of the token that accumulator e belongs to.
    INLINE const Factors& of(int e) const { return factors[e / 4 * 8 + lane_index() % 4 * 2 + e % 2]; }
};

static_assert(STAGES * sizeof(Stage) + 1024 == SHARED_BYTES);

// Starts copying a chunk's rows of a matrix into a tile. Rows past its end become zeros.
template <int SLABS>
INLINE void fetch_tile(u8* tile, const Half* source, int stride, int count) {
    const int first = threadIdx.x / 8, piece = threadIdx.x % 8;
    const u32 target = shared_address(tile) + tile_offset(first, piece, CHUNK);
#pragma unroll
    for (int skip = 0; skip < CHUNK; skip += THREADS / 8) {
        const bool present = first + skip < count;
        const Half* row = source + (present ? first + skip : 0) * stride + piece * 8;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            copy_chunk(target + slab * SLAB_BYTES + skip * SLAB_ROW_BYTES, row + slab * SLAB_WIDTH, present ? 16 : 0);
    }
}

INLINE void fetch(const Prefill& args, Chunk chunk, Stage& stage) {
    if (chunk.count > 0) {
        const int head = blockIdx.y, heads = args.layer.value_heads(),
                  channels = (2 * args.layer.key_heads + heads) * DIM;
        const Half* values = args.convolved_at(chunk.token, VALUE, head) + blockIdx.x * BLOCK_ROWS;
        fetch_tile<2>(stage.keys, args.convolved_at(chunk.token, KEY, head), channels, chunk.count);
        fetch_tile<2>(stage.queries, args.convolved_at(chunk.token, QUERY, head), channels, chunk.count);
        fetch_tile<1>(stage.values, values, channels, chunk.count);
        fetch_tile<1>(stage.triangles, args.triangle_at(chunk.token, head), heads * CHUNK, chunk.count);
        const int i = threadIdx.x;
        if (i < CHUNK)
            copy_chunk(shared_address(stage.factors + i),
                       args.factors_at(chunk.token + (i < chunk.count ? i : 0), head), i < chunk.count ? 16 : 0);
    }
    commit_copies();
}

// Accumulators become A operands, one for each 16 columns.
template <int N>
INLINE void to_operands(const float (&c)[8 * N], u32 (&a)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) a[i / 4][i % 4] = pack(c[2 * i], c[2 * i + 1]);
}

// Starts c = Sᵀ times the transpose of a tile of keys or queries.
INLINE void start_reading(float (&c)[CHUNK / 2], const u32 (&state)[KEY_BLOCKS][4], const u8* tile) {
#if HOPPER
    const Operand b = Operand::at(shared_address(tile));
    begin_products();
#pragma unroll
    for (int d = 0; d < KEY_BLOCKS; ++d) wgmma(c, state[d], b + (d / 4 * SLAB_BYTES + d % 4 * 32), d > 0);
    commit_products();
#else
#pragma unroll
    for (int e = 0; e < CHUNK / 2; ++e) c[e] = 0;
#pragma unroll
    for (int d = 0; d < KEY_BLOCKS; ++d)
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; ++n) {
            u32 b[4];
            load_matrices(b, block_address(shared_address(tile), n, d));
            times_transposed(c + 8 * n, state[d], b);
        }
#endif
}

// Starts Sᵀ += updates × K.
INLINE void start_update(float (&state)[DIM / 2], u32 (&updates)[TOKEN_BLOCKS][4], const u8* keys) {
#if HOPPER
    const Operand b = Operand::at(shared_address(keys), SLAB_BYTES);
    pin(state), pin(updates);
    begin_products();
#pragma unroll
    for (int j = 0; j < TOKEN_BLOCKS; ++j) wgmma_down(state, updates[j], b + j * 16 * SLAB_ROW_BYTES);
    commit_products();
#else
#pragma unroll
    for (int j = 0; j < TOKEN_BLOCKS; ++j)
#pragma unroll
        for (int d = 0; d < KEY_BLOCKS; ++d) {
            u32 b[4];
            load_matrices_transposed(b, block_address(shared_address(keys), j, d));
            times(state + 8 * d, updates[j], b);
        }
#endif
}

// Waits for the product into c, after which PENDING others were started.
template <int PENDING, int N>
INLINE void await(float (&c)[N]) {
#if HOPPER
    await_products<PENDING>();
    pin(c);
#endif
}

// Keeps operands in their registers up to here, since wgmma reads them after it has been issued.
template <int N>
INLINE void hold(u32 (&a)[N][4]) {
#if HOPPER
    pin(a);
#endif
}

// Clears the elements of a B fragment on the diagonal whose k is not below n + `slack`.
INLINE u32 below(u32 fragment, int slack) {
    const int n = lane_index() / 4 + slack, k = lane_index() % 4 * 2;
    return fragment & ((k < n ? 0xffff : 0) | (k + 1 < n ? 0xffff0000 : 0));
}

// Turns Sᵀ Kᵀ into Uᵀ. T's diagonal is all ones, and is not stored.
INLINE void solve_updates(float (&c)[CHUNK / 2], const Stage& stage) {
#pragma unroll
    for (int n = 0; n < TOKEN_BLOCKS; ++n) {
        Packed<8> values;
        load_matrices_transposed(values.words, block_address(shared_address(stage.values), n, threadIdx.x / 32));
#pragma unroll
        for (int e = 8 * n; e < 8 * n + 8; ++e) c[e] = values[e % 8] - stage.of(e).recalled * c[e];
    }
    u32 a[TOKEN_BLOCKS][4];
    to_operands(c, a);
#pragma unroll
    for (int j = 0; j < TOKEN_BLOCKS; ++j)
#pragma unroll
        for (int i = j; i < TOKEN_BLOCKS; ++i) {
            u32 b[4];
            load_matrices_transposed(b, block_address(shared_address(stage.triangles), j, i));
            if (i == j) b[0] = below(b[0], 0), b[2] = 0, b[3] = below(b[3], 0);
            times(c + 8 * i, a[j], b);
        }
}

// Turns Sᵀ Qᵀ into Oᵀ, and writes this warp's 16 columns of O.
INLINE void write_outputs(float (&c)[CHUNK / 2], const u32 (&updates)[TOKEN_BLOCKS][4], const Stage& stage, Half* out,
                          int stride, int count) {
#pragma unroll
    for (int e = 0; e < CHUNK / 2; ++e) c[e] *= stage.of(e).entering;
#pragma unroll
    for (int j = 0; j < TOKEN_BLOCKS; ++j)
#pragma unroll
        for (int i = j; i < TOKEN_BLOCKS; ++i) {
            u32 b[4];
            load_matrices(b, block_address(shared_address(stage.triangles), i, j));
            if (i == j) b[0] = below(b[0], 1), b[1] = 0, b[3] = below(b[3], 1);
            times_transposed(c + 8 * i, updates[j], b);
        }
#pragma unroll
    for (int m = 0; m < CHUNK / 4; ++m) {
        const u32 pair = transposed(pack(c[2 * m], c[2 * m + 1]));
        const int token = m / 2 * 8 + lane_index() / 4;
        if (token < count) store(out + token * stride + m % 2 * 8 + lane_index() % 4 * 2, Packed<2>{pair});
    }
}

// Where accumulator e lies in Sᵀ.
INLINE int state_row(int e) {
    return blockIdx.x * BLOCK_ROWS + threadIdx.x / 32 * 16 + lane_index() / 4 + e / 2 % 2 * 8;
}
INLINE int state_column(int e) { return e / 4 * 8 + lane_index() % 4 * 2 + e % 2; }

INLINE float2& state_pair(State* state, int e) {
    return *reinterpret_cast<float2*>(&state->memory[state_row(e)][state_column(e)]);
}

INLINE void catch_up(float (&state)[DIM / 2], const DeferredUpdates& deferred) {
#pragma unroll 1
    for (int n = 0; n < deferred.counts[blockIdx.x]; ++n)
#pragma unroll
        for (int e = 0; e < DIM / 2; ++e)
            state[e] = updated(state[e], deferred.decays[n], deferred.deltas[n][state_row(e)],
                               deferred.keys[n][state_column(e)]);
}

// The convolution's inputs from before the step. In a head's first block, warps 0 to 2 hold those of a Kind each.
struct OldInputs {
    Packed<4> rows[TAPS - 1] = {};

    INLINE static bool held() { return blockIdx.x == 0 && threadIdx.x / 32 <= VALUE; }

    INLINE explicit OldInputs(const State* state) {
#pragma unroll
        for (int i = 0; i < TAPS - 1; ++i)
            if (held() && state) rows[i] = load<4>(state->inputs[threadIdx.x / 32][i] + lane_index() * 4);
    }

    // Saves the last inputs before token `end`. The sequence's tokens in this step start at `start`.
    INLINE void save(const Layer& layer, int start, int end, State* state) const {
        if (!held()) return;
        const int kind = threadIdx.x / 32, column = lane_index() * 4;
        Packed<4> oldest = rows[0], middle = rows[1], newest = rows[2];
        for (int token = max(start, end - (TAPS - 1)); token < end; ++token)
            oldest = middle, middle = newest, newest = load<4>(layer.input(token, kind, blockIdx.y) + column);
        store(state->inputs[kind][0] + column, oldest);
        store(state->inputs[kind][1] + column, middle);
        store(state->inputs[kind][2] + column, newest);
    }
};

extern "C" __global__ __launch_bounds__(THREADS) void deltanet_scan(const __grid_constant__ Prefill args) {
    Stage* stages = reinterpret_cast<Stage*>(tile_memory());
    const Layer& layer = args.layer;
    const RecurrentWork sequence = layer.work[blockIdx.z];
    if (!is_prefilling(sequence)) return take_turn();
    const int head = blockIdx.y, chunks = chunk_count(sequence);

    State* const before = layer.state(sequence, sequence.position - 1, head);
    const OldInputs old_inputs(before);
    float state[DIM / 2];
#pragma unroll
    for (int e = 0; e < DIM / 2; e += 2) {
        const float2 pair = before ? state_pair(before, e) : float2{};
        state[e] = pair.x, state[e + 1] = pair.y;
    }
    if (before) catch_up(state, before->deferred);
    wait_for_inputs();
    for (int index = 0; index < STAGES - 1; ++index) fetch(args, chunk_of(sequence, index), stages[index]);

    for (int index = 0; index < chunks; ++index) {
        const Chunk chunk = chunk_of(sequence, index);
        const Stage& stage = stages[index % STAGES];
        u32 rounded[KEY_BLOCKS][4];
        to_operands(state, rounded);
        hold(rounded);
        await_copies<STAGES - 2>();
#if HOPPER
        publish_tiles();
#endif
        __syncthreads();

        float updates[CHUNK / 2], outputs[CHUNK / 2];
        const auto fetch_ahead = [&] {
            fetch(args, chunk_of(sequence, index + STAGES - 1), stages[(index + STAGES - 1) % STAGES]);
        };
        if (!HOPPER) fetch_ahead();
        start_reading(updates, rounded, stage.keys);
        start_reading(outputs, rounded, stage.queries);
        if (HOPPER) fetch_ahead();
        await<1>(updates);
        solve_updates(updates, stage);

        u32 plain[TOKEN_BLOCKS][4], decayed[TOKEN_BLOCKS][4];
        to_operands(updates, plain);
#pragma unroll
        for (int e = 0; e < CHUNK / 2; ++e) updates[e] *= stage.of(e).leaving;
        to_operands(updates, decayed);
        await<0>(outputs);
        hold(rounded);
        scale(state, stage.factors[0].whole);
        start_update(state, decayed, stage.keys);
        Half* out = layer.output(chunk.token, head) + blockIdx.x * BLOCK_ROWS + threadIdx.x / 32 * 16;
        write_outputs(outputs, plain, stage, out, layer.value_heads() * DIM, chunk.count);
        State* const after = layer.state(sequence, sequence.position + chunk.token - sequence.token, head);
        await<0>(state);
        hold(decayed);

        if (!after) continue;
        if (threadIdx.x == 0) after->deferred.counts[blockIdx.x] = 0;
        old_inputs.save(layer, sequence.token, chunk.token + chunk.count, after);
#pragma unroll
        for (int e = 0; e < DIM / 2; e += 2) state_pair(after, e) = {state[e], state[e + 1]};
    }
    start_next_kernel();
}

// The gated norm, in place. Grid: (value heads, chunks), with 256 threads, of which 16 share a token.
extern "C" __global__ void deltanet_finish(const __grid_constant__ Prefill args) {
    const Layer& layer = args.layer;
    RecurrentWork sequence;
    const Chunk chunk = args.find_chunk(blockIdx.y, sequence);
    const int head = blockIdx.x, first = threadIdx.x / 16, column = threadIdx.x % 16 * 8;
    float gamma[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) gamma[i] = layer.gamma[column + i];
    take_turn();
    if (chunk.count <= 0) return;

    Packed<8> outputs[CHUNK / 16] = {}, zs[CHUNK / 16] = {};
#pragma unroll
    for (int n = 0; n < CHUNK / 16; ++n)
        if (const int i = first + 16 * n; i < chunk.count) {
            outputs[n] = load<8>(layer.output(chunk.token + i, head) + column);
            zs[n] = load<8>(layer.z_of(chunk.token + i, head) + column);
        }
#pragma unroll
    for (int n = 0; n < CHUNK / 16; ++n) {
        float o[8];
#pragma unroll
        for (int e = 0; e < 8; ++e) o[e] = outputs[n][e];
        const Packed<8> y = layer.finish(o, zs[n], gamma);
        if (const int i = first + 16 * n; i < chunk.count) store(layer.output(chunk.token + i, head) + column, y);
    }
}
