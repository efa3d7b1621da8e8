// Products with many rows of 16-bit weights and many tokens, on Hopper: an FFN's gates and ups, or the logits.
//
// As in hopper.cu, a tile is BLOCK_N rows of W by BLOCK_M tokens, and a warp has 16 of those rows. But a block stays
// for tile after tile, and finishes each from its registers. So the ring fills with the next tile meanwhile.
//
// Grid: clusters of two blocks, which take neighbouring tiles of rows, and take turns to fetch x for both.
// Block: two warpgroups multiply; one warp feeds the ring; one warp finds the norm's scales.
//
// With GATING a warp's rows are eight gates and then their ups, so each thread holds both halves of its outputs.
//
// With INVARIANT it has the bits that hopper.cu gives a product of one segment.

// What gemm/weights.cuh leaves open, and this kernel does not.
#define BLOCK_N 128
#define SLABS 1
#define WEIGHT_BITS 16
#define GROUP 128
#define FLOAT_CODES 0
#define ADDENDS 0
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/weights.cuh"

struct PersistentArgs {
    TmaDescriptor weights;
    TmaDescriptor inputs;
    Epilogue epilogue;  // GATE with GATING, else STORE_FLOAT; it may end a norm
};

constexpr int MATH_WARPS = BLOCK_N / STRIP, MATH_THREADS = MATH_WARPS * 32;
constexpr int TILE_OUTPUTS = GATING ? BLOCK_N / 2 : BLOCK_N;
constexpr int OUTPUTS_AT = STAGES * STAGE_BYTES;  // with GATING, a slab of BLOCK_M rows
constexpr int GROUP_READY = 1;                    // a named barrier for each warpgroup
static_assert(BLOCK_M % 32 == 0);

struct Ring {
    Barrier full[STAGES];
    Barrier empty[STAGES];  // for both blocks
};

// The factors of a tile's tokens.
struct Scales {
    alignas(8) float values[BLOCK_M];
    Barrier full, empty;
};

struct Corner {
    int output, token;
};

// The tiles of this block, and the steps along k that each takes.
struct Tour {
    uint2 grid;  // of the clusters' tiles: along the rows, and along the tokens
    int tiles, steps;
    int scalings;  // the first so many tiles bring new scales

    INLINE Tour(const Epilogue& e)
        : grid{u32(ceil_div(e.outputs, 2 * TILE_OUTPUTS)), u32(ceil_div(e.tokens, BLOCK_M))},
          tiles(ceil_div(grid.x * grid.y - blockIdx.y, gridDim.y)),
          steps(e.depth / SLAB_WIDTH),
          scalings(e.squares && grid.y > 1 ? tiles : 1) {}

    INLINE Corner corner(int tile) const {
        const u32 index = tile * gridDim.y + blockIdx.y;
        const uint2 cell = in_patches({index % grid.x, index / grid.x}, grid, false);
        return {int(2 * cell.x + blockIdx.x) * TILE_OUTPUTS, int(cell.y) * BLOCK_M};
    }
};

// Run by one thread. The first steps' weights are on their way before x is ready.
INLINE void feed(const PersistentArgs& args, const Tour& tour, Ring& ring, u32 stages) {
    const u64 policy = tour.grid.y == 1 ? read_once() : read_again();
    const auto copy_weights = [&](Corner corner, int step, int stage) {
        ring.full[stage].arrive_expecting(WEIGHT_BYTES + INPUT_BYTES);
        const u32 target = stages + stage * STAGE_BYTES;
        if (GATING) copy_paired_box(target, args.weights, step, corner.output / 8, ring.full[stage], policy);
        else copy_box(target, args.weights, corner.output, 0, step, ring.full[stage], policy);
    };
    const int head_start = min(STAGES, tour.steps);
    prefetch_map(args.inputs);
#pragma unroll 1
    for (int step = 0; step < head_start; ++step) copy_weights(tour.corner(0), step, step);
    wait_for_inputs();

    RingCursor cursor;
    int turn = 0;
#pragma unroll 1
    for (int tile = 0; tile < tour.tiles; ++tile) {
        const Corner corner = tour.corner(tile);
#pragma unroll 1
        for (int step = 0; step < tour.steps; ++step, turn ^= 1, cursor.advance(STAGES)) {
            if (tile || step >= head_start) {
                ring.empty[cursor.stage].wait(cursor.parity ^ 1);
                copy_weights(corner, step, cursor.stage);
            }
            const u32 target = stages + cursor.stage * STAGE_BYTES + INPUTS_AT;
            if (turn == blockIdx.x)
                broadcast_box(target, args.inputs, corner.token, step, ring.full[cursor.stage], 0b11);
        }
    }
}

// Run by one warp, while each tile is multiplied.
INLINE void find_scales(const Epilogue& e, const Tour& tour, Scales& scales) {
    wait_for_inputs();
#pragma unroll 1
    for (int tile = 0; tile < tour.scalings; ++tile) {
        if (tile) scales.empty.wait((tile - 1) % 2);
        find_token_scales(e, token_tile(e, nullptr, tour.corner(tile).token / BLOCK_M), 1, scales.values);
        scales.full.arrive();
    }
}

// A math warp's place in the ring. It releases only a stage that will be refilled, for the reason in hopper.cu.
struct Reader {
    Ring& ring;
    int refills;
    RingCursor cursor;

    INLINE void multiply(float (&sums)[BLOCK_M / 2], int steps, u32 stages, int warp) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, cursor.advance(STAGES)) {
            const u32 stage = stages + cursor.stage * STAGE_BYTES;
            const Operand weights = Operand::at(stage + warp / 4 * 64 * SLAB_ROW_BYTES);
            const Operand inputs = Operand::at(stage + INPUTS_AT);
            ring.full[cursor.stage].wait(cursor.parity);
            pin(sums);
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k) wgmma(sums, weights + k * 32, inputs + k * 32, step || k);
            commit_products();
            await_products<0>();  // the other warpgroup keeps the tensor cores busy
            pin(sums);
            if (refills-- > 0 && lane_index() < 2) ring.empty[cursor.stage].arrive_in_block(lane_index());
        }
    }
};

// The factors of the two tokens that a thread has among eight.
INLINE float2 scales_of(const float* scales, int eight) {
    return reinterpret_cast<const float2*>(scales)[eight * 4 + lane_index() % 4];
}

INLINE float bias_of(const Epilogue& e, int part, int output) {
    return e.bias && output < e.outputs ? widen(e.bias[part * e.outputs + output].bits) : 0;
}

// A warpgroup turns its outputs round in shared memory, so that each token's 32 are written together.
INLINE void finish_gating(const Epilogue& e, const float (&sums)[BLOCK_M / 2], const float* scales, Corner corner,
                          int warp) {
    u8* const outputs = tile_memory() + OUTPUTS_AT;
    const int lane = lane_index(), output = corner.output + warp * 8 + lane / 4;
    const float bias = bias_of(e, 0, output), up_bias = bias_of(e, 1, output);
    wait_at(GROUP_READY + warp / 4, 128);  // the last tile's have been read
#pragma unroll
    for (int first = 0; first < BLOCK_M / 8; first += 4) {
        u32 matrices[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float* c = sums + 4 * (first + i);
            const float2 scale = scales_of(scales, first + i);
            matrices[i] = pack(gated(ACTIVATION, c[0] * scale.x + bias, c[2] * scale.x + up_bias),
                               gated(ACTIVATION, c[1] * scale.y + bias, c[3] * scale.y + up_bias));
        }
        store_matrices_transposed(shared_address(outputs) + tile_offset(first * 8 + lane, warp, BLOCK_M), matrices);
    }
    wait_at(GROUP_READY + warp / 4, 128);
    const int chunk = warp / 4 * 4 + lane % 4, count = corner.output < e.outputs ? e.tokens - corner.token : 0;
    Half* const out = static_cast<Half*>(e.out) + i64(corner.token) * e.out_stride + corner.output + chunk * 8;
#pragma unroll
    for (int first = 0; first < BLOCK_M; first += 32) {
        const int token = first + warp % 4 * 8 + lane / 4;
        const Packed<8> y = load<8>(reinterpret_cast<const Half*>(outputs + tile_offset(token, chunk, BLOCK_M)));
        if (token < count) store(out + token * e.out_stride, y);
    }
}

// A warp's store covers eight adjacent floats, a whole sector, for each of four tokens.
INLINE void finish_floats(const Epilogue& e, const float (&sums)[BLOCK_M / 2], const float* scales, Corner corner,
                          int warp) {
    const int output = corner.output + warp * STRIP + lane_index() / 4, token = corner.token + lane_index() % 4 * 2;
    const float biases[2] = {bias_of(e, 0, output), bias_of(e, 0, output + 8)};
    float* out = static_cast<float*>(e.out) + i64(token) * e.out_stride + output;
#pragma unroll
    for (int eight = 0; eight < BLOCK_M / 8; ++eight, out += 8 * e.out_stride) {
        const float2 scale = scales_of(scales, eight);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (token + eight * 8 + i % 2 < e.tokens && output + i / 2 * 8 < e.outputs)
                out[i % 2 * e.out_stride + i / 2 * 8] =
                    sums[4 * eight + i] * (i % 2 ? scale.y : scale.x) + biases[i / 2];
    }
}

extern "C" __global__ void __launch_bounds__(MATH_THREADS + 64, 1) gemm(const __grid_constant__ PersistentArgs args) {
    __shared__ Ring ring;
    __shared__ Scales scales;
    const Epilogue& e = args.epilogue;
    const u32 stages = shared_address(tile_memory());
    const int warp = warp_index();
    const Tour tour(e);
    if (threadIdx.x < STAGES) {
        ring.full[threadIdx.x].init(1);
        ring.empty[threadIdx.x].init(2 * MATH_WARPS);
        if (threadIdx.x == 0) scales.full.init(32), scales.empty.init(MATH_THREADS);
        publish_barriers();
    }
    start_next_kernel();
    sync_cluster();

    if (warp == MATH_WARPS) {
        if (lane_index() == 0) feed(args, tour, ring, stages);
        __syncwarp();
    } else if (warp == MATH_WARPS + 1) {
        find_scales(e, tour, scales);
    } else {
        Reader reader{ring, tour.tiles * tour.steps - STAGES};
        wait_for_inputs();
#pragma unroll 1
        for (int tile = 0; tile < tour.tiles; ++tile) {
            float sums[BLOCK_M / 2];
            reader.multiply(sums, tour.steps, stages, warp);
            if (tile < tour.scalings) scales.full.wait(tile % 2);
            if (GATING) finish_gating(e, sums, scales.values, tour.corner(tile), warp);
            else finish_floats(e, sums, scales.values, tour.corner(tile), warp);
            if (tile + 1 < tour.scalings) scales.empty.arrive();
        }
    }
    leave_cluster_together();
}
