// LoRA's addend s B A x, with a different adapter for each token. tmcy/backend/lora.py describes the matrices.
//
// `group_tokens` runs once a step, and sorts the tokens into groups of 16 that share an adapter. For each
// projection, `shrink` then computes s A x and `expand` multiplies that by B. Their grids do not depend on the
// adapters, so one graph serves them all.
//
// A dot product may take its terms in any order. So both kernels feed the tensor cores with whatever a lane's
// widest load brings, in the same order for both operands, and need no tiles in shared memory.
#include "common/copy.cuh"
#include "common/layouts.cuh"
#include "common/mma.cuh"
#include "common/threads.cuh"

constexpr int GROUP_TOKENS = 16;
constexpr int RANK_UNIT = 16;
constexpr int WINDOW_ROWS = 64;
constexpr int NO_TOKEN = -1;

// One projection of an adapter. An adapter is an array of these; `ranks` is 0 where it changes nothing.
struct LoraMatrices {
    const Half* a;
    const Half* b;
    const float* scales;
    const int* starts;
    int ranks, width;
};

struct TokenGroup {
    const LoraMatrices* adapter;  // null for tokens without one
    int tokens[GROUP_TOKENS];
};

// What `group_tokens` knows of a row.
struct Member {
    const LoraMatrices* adapter;
    int leader;  // the first row with this adapter
    int before;  // the adapter's tokens in earlier rows
    int total;   // all of the adapter's tokens if this is the leader, and otherwise 0
};

static_assert(sizeof(LoraMatrices) == 40 && sizeof(TokenGroup) == 72 && sizeof(Member) == 24,
              "tmcy/backend/gpu/lora.py allocates these");

struct GroupArgs {
    const Row* rows;
    const void* slot_adapters;
    Member* members;
    TokenGroup* groups;
    int* group_count;
    int row_count;
};

// One block, whose threads each own a row.
extern "C" __global__ void group_tokens(const __grid_constant__ GroupArgs args) {
    const auto adapters = static_cast<const LoraMatrices* const*>(args.slot_adapters);
    Member* members = args.members;
    for (int i = threadIdx.x; i < args.row_count; i += blockDim.x)
        members[i].adapter = args.rows[i].count && args.rows[i].slot != PADDING ? adapters[args.rows[i].slot] : nullptr;
    __syncthreads();

    for (int i = threadIdx.x; i < args.row_count; i += blockDim.x) {
        const LoraMatrices* adapter = members[i].adapter;
        int leader = i, before = 0, total = 0;
        for (int j = 0; j < args.row_count; ++j) {
            const int count = args.rows[j].count;
            if (members[j].adapter != adapter) continue;
            leader = min(leader, j);
            before += j < i ? count : 0;
            total += count;
        }
        members[i].leader = leader;
        members[i].before = before;
        members[i].total = leader == i ? total : 0;
    }
    __syncthreads();

    for (int i = threadIdx.x; i < args.row_count; i += blockDim.x) {
        const Member member = members[i];
        const Row row = args.rows[i];
        int first = 0, all = 0;
        for (int j = 0; j < args.row_count; ++j) {
            const int count = ceil_div(members[j].total, GROUP_TOKENS);
            first += j < member.leader ? count : 0;
            all += count;
        }
        TokenGroup* groups = args.groups + first;
        const auto put = [&](int place, int token) {
            groups[place / GROUP_TOKENS].tokens[place % GROUP_TOKENS] = token;
        };
        for (int k = 0; k < row.count; ++k) put(member.before + k, row.token + k);
        for (int place = member.total; place % GROUP_TOKENS; ++place) put(place, NO_TOKEN);
        for (int k = 0; k * GROUP_TOKENS < member.total; ++k) groups[k].adapter = member.adapter;
        if (i == 0) *args.group_count = all;
    }
}

// What `shrink` and `expand` both take. The groups and the adapters were finished before the step's embedding,
// so they may be read before the inputs are ready.
struct Projection {
    const TokenGroup* groups;
    const int* group_count;
    float* shrunk;  // [splits][tokens][max_ranks]: the terms of s A x, from as many parts of x
    int site;
    int splits;
    int tokens;
    int max_ranks;

    INLINE float* terms(int split, int token) const { return shrunk + (i64(split) * tokens + token) * max_ranks; }

    // Shares the groups among `workers`. It calls visit(group, matrices, part, parts) for each group of `worker`,
    // who is one of the `parts` that have it.
    template <class Visit>
    INLINE void share_groups(int worker, int workers, Visit visit) const {
        const int count = *group_count, parts = max(1, workers / count), teams = workers / parts;
        if (worker >= teams * parts) return;
        for (int i = worker / parts; i < count; i += teams) {
            const LoraMatrices* adapter = groups[i].adapter;
            visit(groups[i], adapter ? adapter[site] : LoraMatrices{}, worker % parts, parts);
        }
    }
};

struct ShrinkArgs {
    Projection projection;
    const Half* x;
    const float* squares;  // null, or x is the first half of a split norm; see gemm/epilogue.cuh
    int square_count;
    int square_stride;
    int depth;
};

constexpr int SHRINK_WARPS = 8;
constexpr int STEP = 32;            // the inputs that a warp loads at once from each row
constexpr int STEPS_IN_FLIGHT = 4;

// A warp's products of two tokens' rows for each quad with 16 rows of A, over the inputs [first, end).
INLINE void multiply_inputs(float (&sums)[8], const Half* low, const Half* high, const Half* a, int depth, int first,
                            int end) {
    for (int k = first + lane_index() % 4 * 8; k < end; k += STEPS_IN_FLIGHT * STEP) {
        Packed<8> x[STEPS_IN_FLIGHT][2] = {}, w[STEPS_IN_FLIGHT][2] = {};
#pragma unroll
        for (int s = 0; s < STEPS_IN_FLIGHT; ++s) {
            const int at = k + s * STEP;
            if (at >= end) continue;
            if (low) x[s][0] = load<8>(low + at);
            if (high) x[s][1] = load<8>(high + at);
            w[s][0] = load<8>(a + at);
            w[s][1] = load<8>(a + 8 * depth + at);
        }
#pragma unroll
        for (int s = 0; s < STEPS_IN_FLIGHT; ++s)
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                const u32 rows[4] = {x[s][0].words[i], x[s][1].words[i], x[s][0].words[i + 1], x[s][1].words[i + 1]};
                mma(sums, rows, w[s][0].words[i], w[s][0].words[i + 1]);
                mma(sums + 4, rows, w[s][1].words[i], w[s][1].words[i + 1]);
            }
    }
}

// A block takes one group, 16 ranks and one split of the inputs at a time, and its warps divide those inputs.
// Then a thread adds up the warps' sums for one token and one rank.
extern "C" __global__ void __launch_bounds__(SHRINK_WARPS * 32, 2) shrink(const __grid_constant__ ShrinkArgs args) {
    __shared__ float partial[SHRINK_WARPS][GROUP_TOKENS][RANK_UNIT];
    const Projection& p = args.projection;
    const int warp = warp_index(), quad = lane_index() / 4, depth = args.depth;
    const int own_token = threadIdx.x / RANK_UNIT, own_rank = threadIdx.x % RANK_UNIT;
    const auto row_of = [&](int token) { return token == NO_TOKEN ? nullptr : args.x + i64(token) * depth; };
    start_next_kernel();

    p.share_groups(blockIdx.x, gridDim.x, [&](const TokenGroup& group, const LoraMatrices& m, int part, int parts) {
        const Half *low = row_of(group.tokens[quad]), *high = row_of(group.tokens[quad + 8]);
        const int token = group.tokens[own_token], slices = p.splits * SHRINK_WARPS;
        for (int item = part; item < m.ranks / RANK_UNIT * p.splits; item += parts) {
            const int unit = item / p.splits, split = item % p.splits, slice = split * SHRINK_WARPS + warp;
            const int first = depth / STEP * slice / slices * STEP, end = depth / STEP * (slice + 1) / slices * STEP;
            const Half* a = m.a + i64(unit * RANK_UNIT) * depth;
            const float scale = m.scales[unit];
            if (p.splits > 1)
                for (int k = first + lane_index() / RANK_UNIT * 64; k < end; k += 2 * 64)
                    prefetch_line(a + lane_index() % RANK_UNIT * depth + k);
            wait_for_inputs();

            float squares = 0, sums[8] = {};
            if (args.squares && token != NO_TOKEN)
                for (int i = own_rank; i < args.square_count; i += RANK_UNIT)
                    squares += args.squares[token * args.square_stride + i];
            multiply_inputs(sums, low, high, a + quad * depth, depth, first, end);
#pragma unroll
            for (int i = 0; i < 8; ++i)
                partial[warp][quad + i / 2 % 2 * 8][i / 4 * 8 + lane_index() % 4 * 2 + i % 2] = sums[i];
            __syncthreads();

            float sum = 0;
#pragma unroll
            for (int w = 0; w < SHRINK_WARPS; ++w) sum += partial[w][own_token][own_rank];
            if (args.squares) sum *= rsqrtf(sum_over_lanes<RANK_UNIT>(squares) / depth);
            if (token != NO_TOKEN) p.terms(split, token)[unit * RANK_UNIT + own_rank] = scale * sum;
            __syncthreads();
        }
    });
    if (blockIdx.x == 0) wait_for_inputs();
}

struct ExpandArgs {
    Projection projection;
    Half* halves;  // the result is one of these two, and the other is null
    float* floats;
    int outputs;
    int stride;  // a multiple of 8
};

constexpr int EXPAND_WARPS = 4;

// Four ranks of a token's s A x, as two words of an operand.
INLINE uint2 gather_ranks(const Projection& p, int token, int rank) {
    float4 sum = {};
    if (token != NO_TOKEN)
#pragma unroll 8
        for (int split = 0; split < p.splits; ++split) {
            const float4 term = *reinterpret_cast<const float4*>(p.terms(split, token) + rank);
            sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
        }
    return {pack(sum.x, sum.y), pack(sum.z, sum.w)};
}

INLINE void write_outputs(const ExpandArgs& args, int token, int output, const float (&y)[8]) {
    if (token == NO_TOKEN || output >= args.outputs) return;
    const i64 at = i64(token) * args.stride + output;
    if (args.halves) return store(args.halves + at, pack(y));
    float4* fours = reinterpret_cast<float4*>(args.floats + at);
    fours[0] = {y[0], y[1], y[2], y[3]};
    fours[1] = {y[4], y[5], y[6], y[7]};
}

// A warp takes one group and a run of windows of B. Its rows are dealt to the eight products so that a lane ends
// with two runs of eight adjacent outputs, for each of two tokens. Tokens that no adapter changes here get zeros.
extern "C" __global__ void __launch_bounds__(EXPAND_WARPS * 32, 4) expand(const __grid_constant__ ExpandArgs args) {
    const Projection& p = args.projection;
    const int quad = lane_index() / 4, in_quad = lane_index() % 4, windows = ceil_div(args.outputs, WINDOW_ROWS);
    const int worker = blockIdx.x * EXPAND_WARPS + warp_index(), workers = gridDim.x * EXPAND_WARPS;
    start_next_kernel();

    p.share_groups(worker, workers, [&](const TokenGroup& group, const LoraMatrices& m, int part, int parts) {
        const int first = windows * part / parts, end = windows * (part + 1) / parts;
        const int low = group.tokens[quad], high = group.tokens[quad + 8];
        if (first == end) return;
        if (p.splits > 1)
            for (int line = first * m.width + lane_index(); line < end * m.width; line += 32)
                prefetch_line(m.b + i64(line) * 64);
        int start = m.width ? m.starts[first] : 0, loaded = -1;
        u32 shrunk[4];
        wait_for_inputs();

        for (int window = first; window < end; ++window) {
            const int next_start = m.width && window + 1 < end ? m.starts[window + 1] : 0;
            const Half* b = m.b + i64(window * WINDOW_ROWS + quad / 2 * 8 + quad % 2) * m.width + in_quad * 4;
            float sums[8][4] = {};
            for (int k = 0; k < m.width; k += RANK_UNIT) {
                Packed<4> w[8];
#pragma unroll
                for (int i = 0; i < 8; ++i) w[i] = load<4>(b + (i / 4 * 32 + i % 4 * 2) * m.width + k);
                if (loaded != start + k) {
                    loaded = start + k;
                    const uint2 upper = gather_ranks(p, low, loaded + in_quad * 4);
                    const uint2 lower = gather_ranks(p, high, loaded + in_quad * 4);
                    shrunk[0] = upper.x, shrunk[1] = lower.x, shrunk[2] = upper.y, shrunk[3] = lower.y;
                }
                __syncwarp();
#pragma unroll
                for (int i = 0; i < 8; ++i) mma(sums[i], shrunk, w[i].words[0], w[i].words[1]);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int run = i / 2, is_high = i % 2;
                float y[8];
#pragma unroll
                for (int j = 0; j < 8; ++j) y[j] = sums[run * 4 + j / 2][is_high * 2 + j % 2];
                write_outputs(args, is_high ? high : low, window * WINDOW_ROWS + run * 32 + in_quad * 8, y);
            }
            start = next_start;
        }
    });
    if (blockIdx.x == 0) wait_for_inputs();
}
