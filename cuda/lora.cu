// LoRA's addend s B A x, with a different adapter for each token. tmcy/backend/lora.py describes the matrices.
//
// `group_tokens` runs once a step, and sorts the tokens into groups of 16 that share an adapter. For each
// projection, `shrink` then computes s A x and `expand` multiplies that by B. Their grids do not depend on the
// adapters, so one graph serves them all. On Hopper the projection's GEMM runs beside both: `shrink` tells it
// when x is ready, by counting the step's projections in `progress`.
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
constexpr int MAX_SPLITS = 8;
constexpr int WARPS = 4;  // in a block of `shrink` or `expand`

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
    int* progress;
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
        if (i == 0) *args.group_count = all, *args.progress = 0;
    }
}

// What `shrink` and `expand` both take. The groups and the adapters were finished before the step's embedding,
// so they may be read before the inputs are ready.
//
// A block of each fits in the registers that one of the GEMM leaves. Beside a GEMM, every load queues behind its
// weights. So both kernels fetch the adapter ahead, and after the wait they issue their loads in few rounds.
struct Projection {
    const TokenGroup* groups;
    const int* group_count;
    float* shrunk;  // [max_splits][tokens][max_ranks]: the terms of s A x, from as many parts of x
    int site;
    int shrinkers;  // the blocks that share the work of `shrink`
    int max_splits;
    int tokens;
    int max_ranks;

    INLINE float* terms(int split, int token) const { return shrunk + (i64(split) * tokens + token) * max_ranks; }

    // As many as leave each of a group's blocks one piece of work.
    INLINE int splits(const LoraMatrices& m) const {
        return max(1, min(shrinkers / *group_count / max(m.ranks / RANK_UNIT, 1), max_splits));
    }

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
    int* progress;
    int number;  // of this projection in the step, from 1
    int square_count;
    int square_stride;
    int depth;
};

constexpr int STEP = 32;  // the inputs that a warp loads at once from each row
constexpr int STEPS_IN_FLIGHT = 4;
constexpr int RANK_PAIRS = RANK_UNIT / 2;

// A warp's products of two tokens' rows for each quad with 16 rows of A, over the inputs [first, end).
// It calls `meanwhile` once, after the wait, while its first loads are under way.
template <class Meanwhile>
INLINE void multiply_inputs(float (&sums)[8], const Half* low, const Half* high, const Half* a, int depth, int first,
                            int end, Meanwhile meanwhile) {
    for (int k = first; k < end || k == first; k += STEPS_IN_FLIGHT * STEP) {
        const int own = k + lane_index() % 4 * 8;
        Packed<8> x[STEPS_IN_FLIGHT][2] = {}, w[STEPS_IN_FLIGHT][2] = {};
#pragma unroll
        for (int s = 0; s < STEPS_IN_FLIGHT; ++s)
#pragma unroll
            for (int i = 0; i < 2; ++i)
                if (k + s * STEP < end) w[s][i] = load<8>(a + i * 8 * depth + own + s * STEP);
        wait_for_inputs();
#pragma unroll
        for (int s = 0; s < STEPS_IN_FLIGHT; ++s) {
            if (low && k + s * STEP < end) x[s][0] = load<8>(low + own + s * STEP);
            if (high && k + s * STEP < end) x[s][1] = load<8>(high + own + s * STEP);
        }
        if (k == first) meanwhile();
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

// A lane's share of 64 of a token's sums of squares, from `first` on. The lanes that share a token sit side by side.
INLINE float add_squares(const ShrinkArgs& args, int token, int first) {
    float sum = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int j = first + half * 32 + threadIdx.x % RANK_PAIRS * 4,
                  left = token == NO_TOKEN ? 0 : args.square_count - j;
        const float4 s =
            left > 0 ? *reinterpret_cast<const float4*>(args.squares + token * args.square_stride + j) : float4{};
        sum += sum_of_first(s, left);
    }
    return sum;
}

// A block takes one group, 16 ranks and one split of the inputs at a time. Its warps divide those inputs, and add
// up their sums in turn, in little enough shared memory to fit beside a GEMM. Then a thread writes two ranks of
// one token. Block 0 only announces x.
extern "C" __global__ void __maxnreg__(104) shrink(const __grid_constant__ ShrinkArgs args) {
    __shared__ float2 totals[GROUP_TOKENS][RANK_PAIRS];
    const Projection& p = args.projection;
    const int warp = warp_index(), quad = lane_index() / 4, depth = args.depth;
    const int own_token = threadIdx.x / RANK_PAIRS, own_pair = threadIdx.x % RANK_PAIRS;
    const auto row_of = [&](int token) { return token == NO_TOKEN ? nullptr : args.x + i64(token) * depth; };
    start_next_kernel();
    if (blockIdx.x == 0) {
        wait_for_inputs();
        if (threadIdx.x == 0) *static_cast<volatile int*>(args.progress) = args.number;
        return;
    }

    const int worker = blockIdx.x - 1;
    p.share_groups(worker, p.shrinkers, [&](const TokenGroup& group, const LoraMatrices& m, int part, int parts) {
        const Half *low = row_of(group.tokens[quad]), *high = row_of(group.tokens[quad + 8]);
        const int token = group.tokens[own_token], splits = p.splits(m), slices = splits * WARPS;
        for (int item = part; item < m.ranks / RANK_UNIT * splits; item += parts) {
            const int unit = item / splits, split = item % splits, slice = split * WARPS + warp;
            const int first = depth / STEP * slice / slices * STEP, end = depth / STEP * (slice + 1) / slices * STEP;
            const Half* a = m.a + i64(unit * RANK_UNIT) * depth;
            if (p.max_splits > 1)
                for (int k = first + lane_index() / RANK_UNIT * 64; k < end; k += 2 * 64)
                    prefetch_line(a + lane_index() % RANK_UNIT * depth + k);
            float scale = m.scales[unit], sums[8] = {}, squares = 0;
            multiply_inputs(sums, low, high, a + quad * depth, depth, first, end,
                            [&] { squares = add_squares(args, token, 0); });
            for (int next = 64; next < args.square_count; next += 64) squares += add_squares(args, token, next);
            if (args.squares) scale *= rsqrtf(sum_over_lanes<RANK_PAIRS>(squares) / depth);

            for (int turn = 0; turn < WARPS; ++turn) {
#pragma unroll
                for (int i = 0; i < 4 && turn == warp; ++i) {
                    float2& total = totals[quad + i % 2 * 8][i / 2 * 4 + lane_index() % 4];
                    total = {sums[2 * i] + (turn ? total.x : 0), sums[2 * i + 1] + (turn ? total.y : 0)};
                }
                __syncthreads();
            }
            if (token != NO_TOKEN) {
                const float2 total = totals[own_token][own_pair];
                float2* terms = reinterpret_cast<float2*>(p.terms(split, token));
                terms[unit * RANK_PAIRS + own_pair] = {scale * total.x, scale * total.y};
            }
            __syncthreads();
        }
    });
}

struct ExpandArgs {
    Projection projection;
    Half* halves;  // the result is one of these two, and the other is null
    float* floats;
    int outputs;
    int stride;  // a multiple of 8
};

// Four ranks of a token's s A x, as two words of an operand.
INLINE uint2 gather_ranks(const Projection& p, int splits, int token, int rank) {
    if (token == NO_TOKEN) return {};
    float4 terms[MAX_SPLITS] = {}, sum = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; ++split)
        if (split < splits) terms[split] = *reinterpret_cast<const float4*>(p.terms(split, token) + rank);
#pragma unroll
    for (const float4 term : terms) sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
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

// Writes a lane's sums for its two tokens, and clears them.
INLINE void write_window(const ExpandArgs& args, int low, int high, int window, float (&sums)[8][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int run = i / 2, is_high = i % 2;
        float y[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            float& sum = sums[run * 4 + j / 2][is_high * 2 + j % 2];
            y[j] = sum, sum = 0;
        }
        write_outputs(args, is_high ? high : low, window * WINDOW_ROWS + run * 32 + lane_index() % 4 * 8, y);
    }
}

constexpr int PIECES_IN_FLIGHT = 3;  // a piece is 16 ranks of a window

// A warp takes one group and a run of windows of B. Its rows are dealt to the eight products so that a lane ends
// with two runs of eight adjacent outputs, for each of two tokens. Tokens that no adapter changes here get zeros.
extern "C" __global__ void __maxnreg__(144) expand(const __grid_constant__ ExpandArgs args) {
    const Projection& p = args.projection;
    const int quad = lane_index() / 4, in_quad = lane_index() % 4, windows = ceil_div(args.outputs, WINDOW_ROWS);
    const int worker = blockIdx.x * WARPS + warp_index(), workers = gridDim.x * WARPS;
    start_next_kernel();

    p.share_groups(worker, workers, [&](const TokenGroup& group, const LoraMatrices& m, int part, int parts) {
        const int first = windows * part / parts, end = windows * (part + 1) / parts;
        const int low = group.tokens[quad], high = group.tokens[quad + 8];
        if (first == end) return;
        if (p.max_splits > 1)
            for (int line = first * m.width + lane_index(); line < end * m.width; line += 32)
                prefetch_line(m.b + i64(line) * 64);
        const int splits = p.splits(m), units = max(m.width / RANK_UNIT, 1);
        int loaded = -1;
        u32 shrunk[4];
        float sums[8][4] = {};
        if (!m.width) wait_for_inputs();

        for (int done = first * units; done < end * units; done += PIECES_IN_FLIGHT) {
            Packed<4> w[PIECES_IN_FLIGHT][8];
            int ranks[PIECES_IN_FLIGHT];
#pragma unroll
            for (int piece = 0; piece < PIECES_IN_FLIGHT; ++piece) {
                const int window = (done + piece) / units, k = (done + piece) % units * RANK_UNIT;
                if (!m.width || window >= end) break;
                const Half* b = m.b + i64(window * WINDOW_ROWS + quad / 2 * 8 + quad % 2) * m.width + in_quad * 4;
                ranks[piece] = m.starts[window] + k;
#pragma unroll
                for (int i = 0; i < 8; ++i) w[piece][i] = load<4>(b + (i / 4 * 32 + i % 4 * 2) * m.width + k);
            }
#pragma unroll
            for (int piece = 0; piece < PIECES_IN_FLIGHT; ++piece) {
                const int window = (done + piece) / units;
                if (window >= end) break;
                if (m.width && loaded != ranks[piece]) {
                    loaded = ranks[piece];
                    wait_for_inputs();
                    const uint2 upper = gather_ranks(p, splits, low, loaded + in_quad * 4);
                    const uint2 lower = gather_ranks(p, splits, high, loaded + in_quad * 4);
                    shrunk[0] = upper.x, shrunk[1] = lower.x, shrunk[2] = upper.y, shrunk[3] = lower.y;
                }
                __syncwarp();
#pragma unroll
                for (int i = 0; m.width && i < 8; ++i) mma(sums[i], shrunk, w[piece][i].words[0], w[piece][i].words[1]);
                if ((done + piece + 1) % units == 0) write_window(args, low, high, window, sums);
            }
        }
    });
    if (blockIdx.x == 0) wait_for_inputs();
}

// Latent attention never expands its cache. It multiplies each head's query by the transpose of that head's key
// rows of W, and each head's mix of latents by its value rows. `add_by_head` adds s B A's part of either product.
struct HeadArgs {
    const TokenGroup* groups;
    const int* group_count;
    const Half* x;  // [tokens][heads][x_width]
    Half* out;      // [tokens][heads][out_width]
    int site;
    int x_width;
    int out_width;
    int latent_dim;
    int head_rows;  // of B, to a head
    int first_row;  // these of them are used
    int row_count;
    int transposed;
};

constexpr int HEAD_WARPS = 16;  // one for each unit of the highest rank

// A, or some rows of B, as a matrix of ranks by features.
struct Factor {
    const Half* origin;
    int features, rank_stride, feature_stride;

    INLINE u32 pair(int rank, int feature, int stride) const {
        const Half* first = origin + rank * rank_stride + feature * feature_stride;
        return first[0].bits | u32(first[stride].bits) << 16;
    }

    INLINE u32 two_features(int rank, int feature) const { return pair(rank, feature, feature_stride); }
    INLINE u32 two_ranks(int rank, int feature) const { return pair(rank, feature, rank_stride); }
};

// Grid: (workers, heads). A block takes one group at a time. Each warp shrinks it to 16 ranks, and then expands
// all the ranks to runs of 8 outputs.
extern "C" __global__ void __launch_bounds__(HEAD_WARPS * 32) add_by_head(const __grid_constant__ HeadArgs args) {
    __shared__ u32 shrunk[HEAD_WARPS][32][4];
    const int warp = warp_index(), quad = lane_index() / 4, pair = lane_index() % 4 * 2;
    const auto head_of = [](int token) { return i64(token) * gridDim.y + blockIdx.y; };
    const auto two_inputs = [&](int token, int k) {
        return token == NO_TOKEN ? 0 : load<2>(args.x + head_of(token) * args.x_width + k).words[0];
    };
    const auto add_two = [&](int token, int n, const float* terms) {
        if (token == NO_TOKEN) return;
        Half* out = args.out + head_of(token) * args.out_width + n;
        const Packed<2> before = load<2>(out);
        store(out, Packed<2>{pack(before[0] + terms[0], before[1] + terms[1])});
    };
    take_turn();

    for (int i = blockIdx.x; i < *args.group_count; i += gridDim.x) {
        const TokenGroup& group = args.groups[i];
        if (!group.adapter || !group.adapter[args.site].ranks) continue;
        const LoraMatrices m = group.adapter[args.site];
        const Factor a = {m.a, args.latent_dim, args.latent_dim, 1};
        const Factor b = {m.b + (blockIdx.y * args.head_rows + args.first_row) * m.width, args.row_count, 1, m.width};
        const Factor first = args.transposed ? b : a, second = args.transposed ? a : b;
        const int low = group.tokens[quad], high = group.tokens[quad + 8], units = m.ranks / RANK_UNIT;

        if (warp < units) {
            const int rank = warp * RANK_UNIT + quad;
            float sums[8] = {};
#pragma unroll 4
            for (int step = 0; step < first.features / 16; ++step) {
                const int k = step * 16 + pair;
                const u32 x[4] = {two_inputs(low, k), two_inputs(high, k), two_inputs(low, k + 8),
                                  two_inputs(high, k + 8)};
                mma(sums, x, first.two_features(rank, k), first.two_features(rank, k + 8));
                mma(sums + 4, x, first.two_features(rank + 8, k), first.two_features(rank + 8, k + 8));
            }
            const float scale = m.scales[warp];
#pragma unroll
            for (int j = 0; j < 4; ++j)
                shrunk[warp][lane_index()][j] = pack(scale * sums[2 * j], scale * sums[2 * j + 1]);
        }
        __syncthreads();

        for (int n = warp * 8; n < second.features; n += HEAD_WARPS * 8) {
            float sums[4] = {};
            for (int unit = 0; unit < units; ++unit) {
                const int rank = unit * RANK_UNIT + pair;
                mma(sums, shrunk[unit][lane_index()], second.two_ranks(rank, n + quad),
                    second.two_ranks(rank + 8, n + quad));
            }
            add_two(low, n + pair, sums);
            add_two(high, n + pair, sums + 2);
            __syncwarp();
        }
        __syncthreads();
    }
}
