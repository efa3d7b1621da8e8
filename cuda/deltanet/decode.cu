// Gated DeltaNet for decoding sequences: the convolution, the update of the state, and the gated norm.
//
// Grid: (value heads, sequences). A block holds one state in registers, and takes it through the sequence's tokens:
// eight adjacent threads own a row of Sᵀ, 16 numbers each, and the block's 32 such teams take four rows each.
// Before that, warps 0 to 3 fetch the query, key, value and z of the even tokens, and warps 4 to 7 of the odd ones.
//
// A state cannot go back. So a sequence with drafts is run twice: `deltanet_verify` gives its outputs and writes its
// inputs to a journal, and after sampling `deltanet_commit` takes the state through the tokens that were kept.
//
// The state was written by an earlier step, so it is on its way before the kernel in front has ended. A block also
// sends for the state of the block that will follow it, which keeps the memory busy while the blocks compute.
#include "common/copy.cuh"
#include "deltanet/layer.cuh"

constexpr int THREADS = 256, TEAM = 8, TEAMS = THREADS / TEAM, ROWS = DIM / TEAMS, QUADS = DIM / 4 / TEAM;
constexpr int Z = VALUE + 1;  // after the Kinds
constexpr int MAX_TOKENS = 16;

struct alignas(8) Gates {
    float decay, beta;
};

struct Decode {
    Layer layer;
    const Token* tokens;
    const int* lengths;  // for the commit
    void* journal;       // a row for each sample: the convolution's inputs, and then each value head's Gates
    int journal_stride;
    int lead;  // the sequences whose blocks run at once

    INLINE Half* journal_input(int sample, int kind, int head) const {
        u8* row = static_cast<u8*>(journal) + i64(sample) * journal_stride;
        return reinterpret_cast<Half*>(row) + layer.first_channel(kind, head);
    }

    INLINE Gates& journal_gates(int sample, int head) const {
        return reinterpret_cast<Gates*>(journal_input(sample, VALUE, layer.value_heads()))[head];
    }
};

INLINE float dot(const float4 (&a)[QUADS], const float4 (&b)[QUADS]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) sum += a[i].x * b[i].x + a[i].y * b[i].y + a[i].z * b[i].z + a[i].w * b[i].w;
    return sum_over_lanes<TEAM>(sum);
}

// This thread's part of a row of DIM floats.
INLINE float4& quad(float* row, int i) { return reinterpret_cast<float4*>(row)[i * TEAM + threadIdx.x % TEAM]; }

INLINE void update(float4& s, float decay, float delta, float4 key) {
    s = {updated(s.x, decay, delta, key.x), updated(s.y, decay, delta, key.y), updated(s.z, decay, delta, key.z),
         updated(s.w, decay, delta, key.w)};
}

INLINE void save_row(const float4 (&values)[QUADS], State& state, int row) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) __stcs(&quad(state.memory[row], i), values[i]);
}

INLINE void catch_up(float4 (&rows)[ROWS][QUADS], DeferredUpdates& deferred, int count) {
#pragma unroll 1
    for (int n = 0; n < count; ++n)
#pragma unroll
        for (int i = 0; i < QUADS; ++i)
#pragma unroll
            for (int r = 0; r < ROWS; ++r)
                update(rows[r][i], deferred.decays[n], deferred.deltas[n][r * TEAMS + threadIdx.x / TEAM],
                       quad(deferred.keys[n], i));
}

// Takes the state through one token, whose output replaces its value. Unless `after` is null, it receives the state,
// or if `deferred` is not 0, only this update, as the last of that many.
template <bool OUTPUT>
INLINE void recur(float4 (&rows)[ROWS][QUADS], float (&vectors)[3][DIM], Gates gates, State* after, int deferred) {
    float4 query[QUADS], key[QUADS];
    float values[ROWS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) query[i] = quad(vectors[QUERY], i), key[i] = quad(vectors[KEY], i);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) values[r] = vectors[VALUE][r * TEAMS + threadIdx.x / TEAM];
    if (after && threadIdx.x < 2) after->deferred.counts[threadIdx.x] = deferred;
    if (deferred && threadIdx.x < DIM) after->deferred.keys[deferred - 1][threadIdx.x] = vectors[KEY][threadIdx.x];
    if (deferred && threadIdx.x == 0) after->deferred.decays[deferred - 1] = gates.decay;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = r * TEAMS + threadIdx.x / TEAM;
        const float decay = gates.decay, delta = gates.beta * (values[r] - decay * dot(rows[r], key));
#pragma unroll
        for (int i = 0; i < QUADS; ++i) update(rows[r][i], decay, delta, key[i]);
        if (after && !deferred) save_row(rows[r], *after, row);
        if (deferred && threadIdx.x % TEAM == 0) after->deferred.deltas[deferred - 1][row] = delta;
        if (!OUTPUT) continue;
        const float o = dot(rows[r], query);
        if (threadIdx.x % TEAM == 0) vectors[VALUE][row] = o;
    }
}

// One warp brings this head's state of a later sequence as far as L2.
INLINE void prefetch_state(const Decode& args, int index, int least_count) {
#if HOPPER
    constexpr int PIECES = 15, PIECE_BYTES = sizeof(State) / PIECES;
    static_assert(sizeof(State) % (16 * PIECES) == 0);
    if (index >= gridDim.y || lane_index() >= PIECES) return;
    const RecurrentWork sequence = args.layer.work[index];
    if (is_prefilling(sequence) || sequence.count < least_count) return;
    if (const State* state = args.layer.state(sequence, args.tokens[sequence.token].position - 1, blockIdx.x))
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(reinterpret_cast<const u8*>(state) +
                                                                        lane_index() * PIECE_BYTES),
                     "n"(PIECE_BYTES));
#endif
}

template <int TOKENS, bool COMMIT>
INLINE void decode(const Decode& args) {
    __shared__ alignas(16) Half inputs[Z + 1][TAPS - 1 + TOKENS][DIM];  // the state's, and then the step's
    __shared__ alignas(16) float vectors[TOKENS][3][DIM];
    __shared__ Gates gates[TOKENS];
    __shared__ DeferredUpdates earlier;
    constexpr int LEAST_COUNT = COMMIT ? 2 : 1;
    const Layer& layer = args.layer;
    const RecurrentWork sequence = layer.work[blockIdx.y];
    start_next_kernel();
    if (is_prefilling(sequence) || sequence.count < LEAST_COUNT) return wait_for_inputs();
    const Token first = args.tokens[sequence.token];
    const int head = blockIdx.x, warp = warp_index(), kind = warp % 4, parity = warp / 4, column = lane_index() * 4;
    State* const before = layer.state(sequence, first.position - 1, head);
    State* const after_first = layer.state(sequence, first.position, head);

    float4 rows[ROWS][QUADS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int i = 0; i < QUADS; ++i)
            rows[r][i] = before ? __ldcs(&quad(before->memory[r * TEAMS + threadIdx.x / TEAM], i)) : float4{};
    const Filters<4> filters = layer.filters<4>(layer.first_channel(min(kind, VALUE), head) + column);
    float gamma[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) gamma[i] = layer.gamma[column + i];
    if (warp == 7) prefetch_state(args, blockIdx.y + args.lead, LEAST_COUNT);
    if (warp == Z) prefetch_line(layer.a_log + head), prefetch_line(layer.dt_bias + head);
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i)
        if (warp < Z) store(inputs[kind][i] + column, before ? load<4>(before->inputs[kind][i] + column) : Packed<4>{});
    if (before && threadIdx.x < sizeof earlier / 16)
        reinterpret_cast<uint4*>(&earlier)[threadIdx.x] = reinterpret_cast<uint4*>(&before->deferred)[threadIdx.x];
    __syncthreads();
    int behind = before ? earlier.counts[0] : 0;
    catch_up(rows, earlier, behind);
    // Once the next product fetches its weights, writing a state takes microseconds. With few sequences a block has
    // time to write it now, as it is before this token. No earlier kernel of the step touches it.
    if (TOKENS == 1 && behind == MAX_DEFERRED && after_first == before && gridDim.y <= args.lead) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) save_row(rows[r], *before, r * TEAMS + threadIdx.x / TEAM);
        behind = 0;
    }
    wait_for_inputs();

    // The first token counts even if its sample has failed, as it does in a step without drafts.
    const int count = COMMIT ? max(1, args.lengths[first.slot] - 1 - first.position) : min(sequence.count, TOKENS);
    const bool saves = COMMIT || count == 1;
    const auto state_after = [&](int t) -> State* {
        if (!saves || t + 1 < count && (first.position + t + 1) % BLOCK_TOKENS) return nullptr;
        return t ? layer.state(sequence, first.position + t, head) : after_first;
    };

    Packed<4> fetched[ceil_div(TOKENS, 2)] = {};
#pragma unroll
    for (int i = 0; i < ceil_div(TOKENS, 2); ++i)
        if (const int t = 2 * i + parity; t < count && !(COMMIT && kind == Z))
            fetched[i] = load<4>(column + (COMMIT      ? args.journal_input(sequence.sample + t, kind, head)
                                           : kind == Z ? layer.z_of(sequence.token + t, head)
                                                       : layer.input(sequence.token + t, kind, head)));
    if (const int t = lane_index(); warp == Z && t < count) {
        const int token = sequence.token + t;
        gates[t] = COMMIT ? args.journal_gates(sequence.sample + t, head)
                          : Gates{exp2_fast(layer.log_decay(token, head)), layer.beta(token, head)};
        if (!saves) args.journal_gates(sequence.sample + t, head) = gates[t];
    }
#pragma unroll
    for (int i = 0; i < ceil_div(TOKENS, 2); ++i)
        if (const int t = 2 * i + parity; t < count) store(inputs[kind][TAPS - 1 + t] + column, fetched[i]);
    __syncthreads();

    for (int t = parity; t < count && kind != Z; t += 2) {
        Packed<4> window[TAPS];
#pragma unroll
        for (int i = 0; i < TAPS; ++i) window[i] = load<4>(inputs[kind][t + i] + column);
        float y[4];
        filters.apply(window, y);
        if (kind != VALUE) scale(y, rsqrtf(head_squares(y) + L2_EPS));
        *reinterpret_cast<float4*>(vectors[t][kind] + column) = {y[0], y[1], y[2], y[3]};
        if (State* const after = state_after(t))
#pragma unroll
            for (int i = 0; i < TAPS - 1; ++i) store(after->inputs[kind][i] + column, window[i + 1]);
        if (!saves && (kind == VALUE || head % layer.group == 0))
            store(args.journal_input(sequence.sample + t, kind, head) + column, window[TAPS - 1]);
    }
    __syncthreads();

    const bool defers = count == 1 && before && after_first == before && behind < MAX_DEFERRED;
    for (int t = 0; t < count; ++t) recur<!COMMIT>(rows, vectors[t], gates[t], state_after(t), defers ? behind + 1 : 0);
    if (COMMIT) return;
    __syncthreads();

    for (int t = warp; t < count; t += THREADS / 32) {
        const float* output = vectors[t][VALUE] + column;
        float o[4] = {output[0], output[1], output[2], output[3]};
        const Packed<4> z = load<4>(inputs[Z][TAPS - 1 + t] + column);
        store(layer.output(sequence.token + t, head) + column, layer.finish(o, z, gamma));
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void deltanet_decode(const __grid_constant__ Decode args) {
    decode<1, false>(args);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void deltanet_verify(const __grid_constant__ Decode args) {
    decode<MAX_TOKENS, false>(args);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void deltanet_commit(const __grid_constant__ Decode args) {
    decode<MAX_TOKENS, true>(args);
}
