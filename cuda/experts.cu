// A mixture of experts, around its two grouped GEMMs. The host never learns the routing.
//
//   choose:   each token takes its CHOSEN best of EXPERTS, and a place in each one's queue;
//   dispatch: the queues are laid end to end, filled with normed tokens and cut into tiles;
//   combine:  each token adds up its experts' outputs, best first.
//
// For up to FEW_TOKENS, `choose_and_dispatch` does the first two in one kernel.
//
// Places come from atomic counters, so they vary from run to run. Results do not: a GEMM treats every
// token of a tile alike.
#include "common/keys.cuh"
#include "common/layouts.cuh"
#include "common/rows.cuh"

static_assert(CHOSEN <= 32 && GROUPS <= 32, "a lane to a choice, and to a group");

constexpr int OWN = ceil_div(EXPERTS, 32);  // experts to a lane

struct Choice {
    int expert;  // PADDING for a padding token
    int row;     // in the expert's queue, and after dispatch in all of them
    float weight;
};

struct Routing {
    const float* logits;  // [tokens][logit_stride]; a shared expert's comes after the others
    Choice* choices;      // [tokens][CHOSEN]
    int* counts;          // [EXPERTS], zero before choose and after combine
    int logit_stride;
    int token_count;
};

struct Router {
    const Token* tokens;
    const float* selection_bias;  // [EXPERTS], or null; with SIGMOID
    const float* expert_scales;   // [EXPERTS], or null
    int renormalize;
    float scale;
    float logit_scale;
};

struct ChooseArgs {
    Routing routing;
    Router router;
};

INLINE float sigmoid(float x) { return 1 / (1 + __expf(-x)); }

struct Best {
    u32 key, expert;
};

// A warp finds the highest of its keys, the lowest expert among equals, and sets that key to 0.
INLINE Best take_best(u32 (&keys)[OWN]) {
    u32 key = 0, expert = EXPERTS;
#pragma unroll
    for (int i = 0; i < OWN; ++i) key = max(key, keys[i]);
    key = __reduce_max_sync(ALL_LANES, key);
#pragma unroll
    for (int i = OWN - 1; i >= 0; --i) expert = keys[i] == key ? i * 32 + lane_index() : expert;
    expert = __reduce_min_sync(ALL_LANES, expert);
#pragma unroll
    for (int i = 0; i < OWN; ++i) keys[i] = i * 32 + lane_index() == expert ? 0 : keys[i];
    return {key, expert};
}

// A warp sets the keys outside its TOP_GROUPS best groups to 0. Lane g holds group g's two best scores, added up.
INLINE void keep_best_groups(u32 (&keys)[OWN]) {
    constexpr int SIZE = EXPERTS / GROUPS;
    const int lane = lane_index();
    u32 own = 0;
    for (int group = 0; group < GROUPS; ++group) {
        u32 members[OWN];
#pragma unroll
        for (int i = 0; i < OWN; ++i) members[i] = (i * 32 + lane) / SIZE == group ? keys[i] : 0;
        const float first = logit_of(take_best(members).key), second = logit_of(take_best(members).key);
        if (lane == group) own = key_of(first + second);
    }
    int ahead = 0;
    for (int group = 0; group < GROUPS; ++group) {
        const u32 other = __shfl_sync(ALL_LANES, own, group);
        ahead += other > own || (other == own && group < lane);
    }
    const u32 kept = __ballot_sync(ALL_LANES, lane < GROUPS && ahead < TOP_GROUPS);
#pragma unroll
    for (int i = 0; i < OWN; ++i) keys[i] = kept >> min((i * 32 + lane) / SIZE, 31) & 1 ? keys[i] : 0;
}

// A warp chooses for a token, and counts its choices. Lane l holds experts l, l + 32, ... and returns choice l.
INLINE Choice choose_experts(const Routing& routing, const Router& router, int token, int* counts) {
    const int lane = lane_index();
    // The softmax keeps the order of the logits, so those serve as its keys.
    const float* row = routing.logits + i64(token) * routing.logit_stride;
    u32 keys[OWN];  // 0 for no expert, or one that is taken
    float logits[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const bool exists = i * 32 + lane < EXPERTS;
        logits[i] = exists ? row[i * 32 + lane] * router.logit_scale : -INF;
        const float bias = SIGMOID && exists && router.selection_bias ? router.selection_bias[i * 32 + lane] : 0;
        keys[i] = exists ? key_of(SIGMOID ? sigmoid(logits[i]) + bias : logits[i]) : 0;
    }
    if (TOP_GROUPS < GROUPS) keep_best_groups(keys);

    int own_expert = 0;
    float own_logit = -INF, top = 0;
#pragma unroll
    for (int rank = 0; rank < CHOSEN; ++rank) {
        const Best best = take_best(keys);
        if (rank == 0) top = logit_of(best.key);
        if (rank == lane) own_expert = best.expert, own_logit = logit_of(best.key);
    }

    const int place = lane < CHOSEN ? atomicAdd(counts + own_expert, 1) : 0;
    const float scale = router.scale * (router.expert_scales ? router.expert_scales[own_expert] : 1);
    float own_mass, total;
    if (SIGMOID) {
        own_mass = lane < CHOSEN ? sigmoid(row[own_expert] * router.logit_scale) : 0;
        total = router.renormalize ? sum_over_lanes(own_mass) + 1e-20f : 1;
    } else {
        float all_mass = 0;
#pragma unroll
        for (int i = 0; i < OWN; ++i) all_mass += __expf(logits[i] - top);
        own_mass = __expf(own_logit - top);
        total = sum_over_lanes(router.renormalize ? own_mass : all_mass);
    }
    return {own_expert, place, own_mass / total * scale};
}

// Grid: tokens, four to a block.
extern "C" __global__ void __launch_bounds__(128) choose(const __grid_constant__ ChooseArgs args) {
    const Routing& routing = args.routing;
    const int token = blockIdx.x * 4 + threadIdx.x / 32;
    start_next_kernel();
    const bool real = token < routing.token_count && args.router.tokens[token].slot != PADDING;
    wait_for_inputs();
    const Choice choice = real ? choose_experts(routing, args.router, token, routing.counts) : Choice{PADDING};
    if (token < routing.token_count && lane_index() < CHOSEN) routing.choices[token * CHOSEN + lane_index()] = choice;
}

struct DispatchArgs {
    Routing routing;
    Router router;
    const Half* x;
    RowNorm norm;
    Half* queues;  // [tokens × CHOSEN][width]
    TokenTile* tiles;
    int tile_count;
    int tile_tokens;
    int width;
};

// A warp adds up `measure(count)` over the experts before `end`.
template <class Measure>
INLINE int sum_before(const int* counts, int end, Measure measure) {
    int sum = 0;
#pragma unroll
    for (int expert = lane_index(); expert < EXPERTS; expert += 32) sum += expert < end ? measure(counts[expert]) : 0;
    return __reduce_add_sync(ALL_LANES, sum);
}

constexpr int FEW_TOKENS = 4;

// Every block routes all the tokens, so that none waits for another. A lane of each warp gets a choice of `token`.
INLINE Choice route_few(const DispatchArgs& args, int token, u32 real_tokens, int (&counts)[EXPERTS]) {
    __shared__ Choice chosen[FEW_TOKENS][CHOSEN];
    for (int each = threadIdx.x / 32; each < args.routing.token_count; each += blockDim.x / 32) {
        const Choice choice =
            real_tokens >> each & 1 ? choose_experts(args.routing, args.router, each, counts) : Choice{PADDING};
        if (lane_index() < CHOSEN) chosen[each][lane_index()] = choice;
    }
    __syncthreads();
    if (token >= args.routing.token_count) return {};
    Choice own = chosen[token][min(lane_index(), CHOSEN - 1)];
    own.row = 0;  // the blocks must agree on the places, which their counters do not
    for (int i = 0; i < token * CHOSEN; ++i) own.row += chosen[i / CHOSEN][i % CHOSEN].expert == own.expert;
    return own;
}

// Grid: a block to a token, and then a warp to an expert, to list its tiles.
template <bool CHOOSES>
INLINE void fill_queues(const DispatchArgs& args) {
    __shared__ int counts[EXPERTS], rows[CHOSEN];
    const Routing& routing = args.routing;
    const int token = blockIdx.x, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const auto itself = [](int count) { return count; };
    const bool lists = token >= routing.token_count;
    const HeldNorm norm(args.norm, args.width);
    u32 real_tokens = 0;
    if (CHOOSES) {
        real_tokens = __ballot_sync(
            ALL_LANES, lane_index() < routing.token_count && args.router.tokens[lane_index()].slot != PADDING);
        for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
        __syncthreads();
    }
    take_turn();
    Choice* choices = routing.choices + token * CHOSEN;
    const HeldRow x(lists ? nullptr : args.x + i64(token) * args.width, args.width);
    const Choice own = CHOOSES ? route_few(args, token, real_tokens, counts)
                       : lists ? Choice{}
                               : choices[min(lane_index(), CHOSEN - 1)];
    for (int expert = threadIdx.x; !CHOOSES && expert < EXPERTS; expert += blockDim.x)
        counts[expert] = routing.counts[expert];

    if (lists) {
        __syncthreads();
        const int expert = min((token - routing.token_count) * warps + warp, EXPERTS);
        const int first_row = sum_before(counts, expert, itself);
        const int first_tile = sum_before(counts, expert, [&](int count) { return ceil_div(count, args.tile_tokens); });
        if (expert == EXPERTS)
            for (int i = first_tile + lane_index(); i < args.tile_count; i += 32) args.tiles[i] = {};
        else
            for (int i = lane_index(); i * args.tile_tokens < counts[expert]; i += 32)
                args.tiles[first_tile + i] = {expert, first_row + i * args.tile_tokens,
                                              min(args.tile_tokens, counts[expert] - i * args.tile_tokens)};
        return;
    }

    if (own.expert == PADDING) {
        if (CHOOSES && threadIdx.x < CHOSEN) choices[threadIdx.x] = own;
        return;
    }
    __syncthreads();
    for (int rank = warp; rank < CHOSEN; rank += warps) {
        const int first_row = sum_before(counts, __shfl_sync(ALL_LANES, own.expert, rank), itself);
        if (lane_index() == rank) choices[rank] = {own.expert, rows[rank] = first_row + own.row, own.weight};
    }
    norm.apply(x, [&](int column, const float (&y)[8]) {
#pragma unroll
        for (int rank = 0; rank < CHOSEN; ++rank) store(args.queues + i64(rows[rank]) * args.width + column, pack(y));
    });
}

extern "C" __global__ void __launch_bounds__(1024) dispatch(const __grid_constant__ DispatchArgs args) {
    fill_queues<false>(args);
}

extern "C" __global__ void __launch_bounds__(1024) choose_and_dispatch(const __grid_constant__ DispatchArgs args) {
    fill_queues<true>(args);
}

struct CombineArgs {
    Routing routing;
    const Half* outputs;  // in the queues' order
    const Half* shared;   // the shared expert's output, or null
    Half* out;
    Half* normed;  // receives the norm of `out`, or is null
    RowNorm norm;
    int width;
    int gates_shared;  // the sigmoid of one more logit weighs the shared expert
    int adds;          // to what `out` holds
};

// Grid: tokens. The routing is read early, past L1: the first GEMM lets no kernel start before `dispatch` has ended.
extern "C" __global__ void __launch_bounds__(1024) combine(const __grid_constant__ CombineArgs args) {
    const Routing& routing = args.routing;
    const i64 start = i64(blockIdx.x) * args.width;
    start_next_kernel();
    const HeldNorm norm(args.norm, args.width);
    Choice choices[CHOSEN];
#pragma unroll
    for (int rank = 0; rank < CHOSEN; ++rank) {
        const Choice& choice = routing.choices[blockIdx.x * CHOSEN + rank];
        choices[rank] = {__ldcg(&choice.expert), __ldcg(&choice.row), __ldcg(&choice.weight)};
    }
    const float shared_weight =
        args.gates_shared ? sigmoid(__ldcg(routing.logits + i64(blockIdx.x) * routing.logit_stride + EXPERTS)) : 1;
    wait_for_inputs();
    if (blockIdx.x == 0)
        for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) routing.counts[expert] = 0;
    if (choices[0].expert == PADDING) return;

    HeldRow out(args.out + start, args.adds ? args.width : 0);
    const HeldRow shared(args.shared ? args.shared + start : nullptr, args.width);
    for_each_chunk(args.width, [&](int column) {
        float sum[8] = {};
        const auto add = [&](Packed<8> part, float weight) {
#pragma unroll
            for (int i = 0; i < 8; ++i) sum[i] += weight * part[i];
        };
#pragma unroll
        for (int rank = 0; rank < CHOSEN; ++rank)
            add(load<8>(args.outputs + i64(choices[rank].row) * args.width + column), choices[rank].weight);
        if (args.shared) add(shared[column], shared_weight);
        if (args.adds) add(out[column], 1);
        out.write(column, pack(sum));
    });
    if (args.normed)  // each thread reads back only what it wrote
        norm.apply(out, [&](int column, const float (&y)[8]) { store(args.normed + start + column, pack(y)); });
}
