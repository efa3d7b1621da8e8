// y = x Wᵀ for few tokens on Hopper, where the cost is streaming W from memory.
//
// It computes yᵀ = W xᵀ, so that W fills wgmma's 64 rows and tokens pad only to 8. W stays row-major.
//
// Grid: (splits of k, tiles of TOKENS tokens, tiles of ROWS rows). The splits form a cluster and add
// their partial sums through each other's shared memory, in rank order.
// Block: a warpgroup per 64 rows multiplies; one warp feeds a ring of stages, each SLABS slabs of W
// and of x; one warp finds the norm's scales; all of them finish the tile.
//
// W does not depend on earlier kernels, so the ring fills with it while they still run.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"

struct GemmArgs {
    TensorMap weights;
    TensorMap inputs;
    Epilogue epilogue;
    int stages;
    int lookahead;  // further stages of W to bring into L2 while waiting for x
    int eager;      // let the next kernel start before this one has its inputs
};

constexpr int MATH_WARPS = ROWS / 16;
constexpr int MAX_STAGES = 16;
constexpr int MAX_SPLITS = 8;
constexpr int WEIGHT_BYTES = SLABS * ROWS * SLAB_ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + SLABS * TOKENS * SLAB_ROW_BYTES;

struct Ring {
    Barrier full[MAX_STAGES];
    Barrier empty[MAX_STAGES];
};

// Run by one thread.
INLINE void feed(const GemmArgs& args, Ring& ring, u32 tiles, int first_step, int steps) {
    const int row = blockIdx.z * (args.epilogue.mode == GATE ? ROWS / 2 : ROWS);
    const u64 weight_policy = gridDim.y == 1 ? read_once() : read_again();
    const auto copy_weights = [&](int step, int stage) {
        ring.full[stage].arrive_expecting(STAGE_BYTES);
        copy_box(tiles + stage * STAGE_BYTES, args.weights, (first_step + step) * SLABS, row, ring.full[stage],
                 weight_policy);
    };
    const auto copy_inputs = [&](int step, int stage) {
        copy_box(tiles + stage * STAGE_BYTES + WEIGHT_BYTES, args.inputs, (first_step + step) * SLABS,
                 blockIdx.y * TOKENS, ring.full[stage], read_again());
    };

    const int head_start = min(args.stages, steps);
    prefetch_map(args.inputs);
    for (int step = 0; step < head_start; ++step) copy_weights(step, step);
    for (int step = head_start; step < min(head_start + args.lookahead, steps); ++step)
        prefetch_box(args.weights, (first_step + step) * SLABS, row);
    wait_for_inputs();
    for (int step = 0; step < head_start; ++step) copy_inputs(step, step);

    RingCursor cursor;
    for (int step = head_start; step < steps; ++step, cursor.advance(args.stages)) {
        ring.empty[cursor.stage].wait(cursor.parity);
        copy_weights(step, cursor.stage);
        copy_inputs(step, cursor.stage);
    }
}

// Run by a warpgroup, on its 64 rows.
INLINE void multiply(float (&sums)[TOKENS / 2], Ring& ring, u32 tiles, int stages, int steps) {
    const Operand weights = Operand::at(tiles + warp_index() / 4 * 64 * SLAB_ROW_BYTES);
    const Operand inputs = Operand::at(tiles + WEIGHT_BYTES);
    RingCursor cursor;
    for (int step = 0; step < steps; ++step, cursor.advance(stages)) {
        const Operand a = weights + cursor.stage * STAGE_BYTES, b = inputs + cursor.stage * STAGE_BYTES;
        ring.full[cursor.stage].wait(cursor.parity);
        pin(sums);
        begin_products();
#pragma unroll
        for (int k = 0; k < SLABS * 4; ++k)
            wgmma(sums, a + (k / 4 * ROWS * SLAB_ROW_BYTES + k % 4 * 32),
                  b + (k / 4 * TOKENS * SLAB_ROW_BYTES + k % 4 * 32), true);
        commit_products();
        await_products<0>();
        pin(sums);
        if (lane_index() == 0) ring.empty[cursor.stage].arrive();
    }
}

extern "C" __global__ void __launch_bounds__((MATH_WARPS + 2) * 32, TOKENS <= 96 || ROWS == 64 && TOKENS <= 128 ? 2 : 1)
    gemm(const __grid_constant__ GemmArgs args) {
    __shared__ Ring ring;
    __shared__ float scales[TOKENS];
    float* partial = reinterpret_cast<float*>(tile_memory());  // takes the ring's place at the end
    const u32 tiles = shared_address(partial);
    const int warp = warp_index(), split = blockIdx.x, splits = gridDim.x;
    const int all_steps = ceil_div(args.epilogue.depth, SLABS * SLAB_WIDTH);
    const int first_step = all_steps * split / splits, steps = all_steps * (split + 1) / splits - first_step;

    if (args.eager) start_next_kernel();
    if (threadIdx.x < args.stages) {
        ring.full[threadIdx.x].init(1);
        ring.empty[threadIdx.x].init(MATH_WARPS);
        publish_barriers();
    }
    TileFinisher finisher(args.epilogue, blockIdx.z, blockIdx.y * TOKENS, split, splits);
    __syncthreads();

    if (warp == MATH_WARPS) {
        if (lane_index() == 0) feed(args, ring, tiles, first_step, steps);
        __syncwarp();
    }
    take_turn();
    finisher.fetch_residual(finisher.token);
    if (warp == MATH_WARPS + 1) find_token_scales(args.epilogue, blockIdx.y * TOKENS, scales);
    if (warp < MATH_WARPS) {
        float sums[TOKENS / 2] = {};
        multiply(sums, ring, tiles, args.stages, steps);
        wait_at(1, MATH_WARPS * 32);  // no warp still reads the ring
        stage_sums(partial, warp * 16, sums);
    }

    if (splits == 1) {
        __syncthreads();
        finisher.finish(scales, [&](int index) { return *reinterpret_cast<float4*>(partial + index); });
        return;
    }
    sync_cluster();
    finisher.finish(scales, [&](int index) {
        float4 parts[MAX_SPLITS] = {};
#pragma unroll
        for (int rank = 0; rank < MAX_SPLITS; ++rank)
            if (rank < splits) parts[rank] = load_from_block(tiles + index * 4, rank);
#pragma unroll
        for (int rank = 1; rank < MAX_SPLITS; ++rank) parts[0] += parts[rank];
        return parts[0];
    });
    leave_cluster_together();
}
