// One token of Gated DeltaNet: the convolution, the update of the state, and the gated norm.
//
// Grid: (value heads, sequences). A block reads and writes one state, which it holds in registers: eight adjacent
// threads own a row of Sᵀ, 16 numbers each, and the block's 32 such teams take four rows each. Warps 0 to 2
// convolve the query, the key and the value; warp 3 has the gates and the norm.
//
// The state was written by an earlier step, so it is on its way before the projection has ended.
#include "common/copy.cuh"
#include "deltanet/layer.cuh"

constexpr int THREADS = 256, TEAM = 8, TEAMS = THREADS / TEAM, ROWS = DIM / TEAMS, QUADS = DIM / 4 / TEAM;

INLINE float dot(const float4 (&a)[QUADS], const float4 (&b)[QUADS]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) sum += a[i].x * b[i].x + a[i].y * b[i].y + a[i].z * b[i].z + a[i].w * b[i].w;
    return sum_over_lanes<TEAM>(sum);
}

// This thread's part of a row of DIM floats.
INLINE float4& quad(float* row, int i) { return reinterpret_cast<float4*>(row)[i * TEAM + threadIdx.x % TEAM]; }

extern "C" __global__ __launch_bounds__(THREADS, 2) void deltanet_decode(const __grid_constant__ Layer args) {
    __shared__ alignas(16) float vectors[3][DIM], output[DIM];
    __shared__ float decay, beta;
    const RecurrentWork sequence = args.work[blockIdx.y];
    if (sequence.count != 1) return take_turn();
    const int head = blockIdx.x, token = sequence.token, team = threadIdx.x / TEAM;
    const int warp = warp_index(), column = lane_index() * 4;
    State* const before = args.state(sequence, sequence.position - 1, head);
    State* const after = args.state(sequence, sequence.position, head);

    float4 rows[ROWS][QUADS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int i = 0; i < QUADS; ++i)
            rows[r][i] = before ? __ldcs(&quad(before->memory[r * TEAMS + team], i)) : float4{};

    Packed<4> z;
    float gamma[4];
    if (warp <= VALUE) {
        const Filters<4> filters = args.filters<4>(args.first_channel(warp, head) + column);
        Packed<4> window[TAPS];
#pragma unroll
        for (int i = 0; i < TAPS - 1; ++i) window[i] = before ? load<4>(before->inputs[warp][i] + column) : Packed<4>{};
        take_turn();
        window[TAPS - 1] = load<4>(args.input(token, warp, head) + column);
#pragma unroll
        for (int i = 0; i < TAPS - 1; ++i) store(after->inputs[warp][i] + column, window[i + 1]);
        float y[4];
        filters.apply(window, y);
        if (warp != VALUE) scale(y, rsqrtf(head_squares(y) + L2_EPS));
        *reinterpret_cast<float4*>(vectors[warp] + column) = {y[0], y[1], y[2], y[3]};
    } else if (warp == 3) {
#pragma unroll
        for (int i = 0; i < 4; ++i) gamma[i] = args.gamma[column + i];
        prefetch_line(args.a_log + head);
        prefetch_line(args.dt_bias + head);
        take_turn();
        z = load<4>(args.z_of(token, head) + column);
        if (column == 0) decay = exp2_fast(args.log_decay(token, head)), beta = args.beta(token, head);
    } else {
        take_turn();
    }
    __syncthreads();

    float4 query[QUADS], key[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) query[i] = quad(vectors[QUERY], i), key[i] = quad(vectors[KEY], i);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = r * TEAMS + team;
        const float delta = beta * (vectors[VALUE][row] - decay * dot(rows[r], key));
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            float4& s = rows[r][i];
            s = {decay * s.x + delta * key[i].x, decay * s.y + delta * key[i].y, decay * s.z + delta * key[i].z,
                 decay * s.w + delta * key[i].w};
            __stcs(&quad(after->memory[row], i), s);
        }
        const float o = dot(rows[r], query);
        if (threadIdx.x % TEAM == 0) output[row] = o;
    }
    __syncthreads();

    if (warp != 3) return;
    float o[4] = {output[column], output[column + 1], output[column + 2], output[column + 3]};
    store(args.output(token, head) + column, args.finish(o, z, gamma));
}
