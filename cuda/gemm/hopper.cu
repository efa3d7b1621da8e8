// y = x Wᵀ for few tokens on Hopper, where the cost is streaming W from memory.
//
// It computes yᵀ = W xᵀ, so that W fills wgmma's 64 rows and tokens pad only to 8. W stays row-major.
//
// Grid: (a cluster, tiles of TOKENS tokens, groups of `sharers` tiles of ROWS rows).
// Cluster: `splits` shares of k, for each tile of the group. A tile's splits add their partial sums
// through each other's shared memory, in order. A split's sharers need the same x, and take turns to
// fetch it for all of them, which spares L2.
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
    int splits;
    int sharers;  // a power of two
};

constexpr int MATH_WARPS = ROWS / 16;
constexpr int MAX_STAGES = 16;
constexpr int WEIGHT_BYTES = SLABS * ROWS * SLAB_ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + SLABS * TOKENS * SLAB_ROW_BYTES;

struct Ring {
    Barrier full[MAX_STAGES];
    Barrier empty[MAX_STAGES];  // in every block that shares x
};

// This block's place in the cluster, and its steps along k.
struct Place {
    int split, sharer, tile, first_step, steps;

    INLINE Place(const GemmArgs& args) : split(blockIdx.x / args.sharers), sharer(blockIdx.x % args.sharers) {
        const int all_steps = ceil_div(args.epilogue.depth, SLABS * SLAB_WIDTH);
        tile = blockIdx.z * args.sharers + sharer;
        first_step = all_steps * split / args.splits;
        steps = all_steps * (split + 1) / args.splits - first_step;
    }
};

// Run by one thread.
INLINE void feed(const GemmArgs& args, const Place& place, Ring& ring, u32 tiles) {
    const int row = place.tile * (args.epilogue.mode == GATE ? ROWS / 2 : ROWS), token = blockIdx.y * TOKENS;
    const u64 weight_policy = gridDim.y == 1 ? read_once() : read_again();
    const u16 sharers = ((1 << args.sharers) - 1) << place.split * args.sharers;
    const auto copy_weights = [&](int step, int stage) {
        const int slab = (place.first_step + step) * SLABS;
        ring.full[stage].arrive_expecting(STAGE_BYTES);
        copy_box(tiles + stage * STAGE_BYTES, args.weights, slab, row, ring.full[stage], weight_policy);
    };
    const auto copy_inputs = [&](int step, int stage) {
        const int slab = (place.first_step + step) * SLABS;
        const u32 target = tiles + stage * STAGE_BYTES + WEIGHT_BYTES;
        if (args.sharers == 1) copy_box(target, args.inputs, slab, token, ring.full[stage], read_again());
        else if ((step & (args.sharers - 1)) == place.sharer) broadcast_box(target, args.inputs, slab, token, ring.full[stage], sharers);
    };

    const int head_start = min(args.stages, place.steps);
    prefetch_map(args.inputs);
    for (int step = 0; step < head_start; ++step) copy_weights(step, step);
    wait_for_inputs();
    for (int step = 0; step < head_start; ++step) copy_inputs(step, step);

    RingCursor cursor;
    for (int step = head_start; step < place.steps; ++step, cursor.advance(args.stages)) {
        ring.empty[cursor.stage].wait(cursor.parity);
        copy_weights(step, cursor.stage);
        copy_inputs(step, cursor.stage);
    }
}

// Run by a warpgroup, on its 64 rows.
INLINE void multiply(float (&sums)[TOKENS / 2], const GemmArgs& args, const Place& place, Ring& ring, u32 tiles) {
    const Operand weights = Operand::at(tiles + warp_index() / 4 * 64 * SLAB_ROW_BYTES);
    const Operand inputs = Operand::at(tiles + WEIGHT_BYTES);
    RingCursor cursor;
    for (int step = 0; step < place.steps; ++step, cursor.advance(args.stages)) {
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
        if (lane_index() < args.sharers) ring.empty[cursor.stage].arrive_in_block(place.split * args.sharers + lane_index());
    }
}

// Adds up a batch's partial sums from all splits, with up to eight reads in flight.
INLINE void gather_splits(float (&sums)[BATCH][4], const GemmArgs& args, const Place& place, u32 address) {
    constexpr int AT_ONCE = TOKENS >= 128 ? 3 : 8 / BATCH;
    for (int first = 0; first < args.splits; first += AT_ONCE) {
        float4 parts[AT_ONCE][BATCH] = {};
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s)
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + s < args.splits)
                    parts[s][i] = load_from_block(address + i * PITCH * 4, (first + s) * args.sharers + place.sharer);
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s)
#pragma unroll
            for (int i = 0; i < BATCH; ++i) add(sums[i], parts[s][i]);
    }
}

extern "C" __global__ void __launch_bounds__((MATH_WARPS + 2) * 32, ROWS * TOKENS <= 64 * 128 ? 2 : 1)
    gemm(const __grid_constant__ GemmArgs args) {
    __shared__ Ring ring;
    __shared__ float scales[TOKENS];
    float* partial = reinterpret_cast<float*>(tile_memory());  // takes the ring's place at the end
    const u32 tiles = shared_address(partial);
    const int warp = warp_index();
    const Place place(args);

    start_next_kernel();
    if (threadIdx.x < args.stages) {
        ring.full[threadIdx.x].init(1);
        ring.empty[threadIdx.x].init(MATH_WARPS * args.sharers);
        publish_barriers();
    }
    TileFinisher finisher(args.epilogue, place.tile, blockIdx.y * TOKENS, place.split, args.splits);
    if (args.sharers > 1) sync_cluster();
    else __syncthreads();

    if (warp == MATH_WARPS) {
        if (lane_index() == 0) feed(args, place, ring, tiles);
        __syncwarp();
    }
    wait_for_inputs();
    finisher.fetch_residuals(finisher.token);
    if (warp == MATH_WARPS + 1) find_token_scales(args.epilogue, blockIdx.y * TOKENS, scales);
    if (warp < MATH_WARPS) {
        float sums[TOKENS / 2] = {};
        multiply(sums, args, place, ring, tiles);
        wait_at(1, MATH_WARPS * 32);  // no warp still reads the ring
        stage_sums(partial, warp * 16, sums);
    }

    if (args.splits == 1) {
        __syncthreads();
        finisher.finish(scales, [&](float(&sums)[BATCH][4], int index) { add_partials(sums, partial + index); });
    } else {
        sync_cluster();
        finisher.finish(scales, [&](float(&sums)[BATCH][4], int index) { gather_splits(sums, args, place, tiles + index * 4); });
    }
    if (gridDim.x > 1) leave_cluster_together();
}
