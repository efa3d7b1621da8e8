// y = x Wᵀ for few tokens on Hopper, where the cost is streaming W from memory.
//
// It computes yᵀ = W xᵀ, so that W fills wgmma's 64 rows and tokens pad only to 8. Plain weights go to
// the tensor cores straight from shared memory; quantised ones are expanded in registers on the way.
// With experts, each tile of tokens has its own W.
//
// Grid: (a cluster, groups of `sharers` tiles of BLOCK_N rows, tiles of BLOCK_M tokens).
// Cluster: `splits` shares of k, for each tile of the group. A tile's splits add their partial sums
// through each other's shared memory, in order. A split's sharers need the same x, and take turns to
// fetch it for all of them, which spares L2.
// Block: a warpgroup per 64 rows multiplies; one warp feeds a ring of stages, each SLABS slabs of W
// and of x; one warp finds the norm's scales; all of them finish the tile.
//
// W does not depend on earlier kernels, so the ring fills with it while they still run. A block runs its
// code about once, from a cold instruction cache, so the loops over steps are not unrolled.
//
// With INVARIANT, a token's result has the same bits in every tiling (segments.cuh), for any number of tokens.
//
// The kernels that compute an addend come just before this one, and only the epilogue needs them. So they
// count in `progress` when x is ready, and the product runs beside them. Only the variants with ADDENDS
// do that, since even testing for an addend would slow every other product.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/segments.cuh"
#include "gemm/weights.cuh"

struct GemmArgs {
    TmaDescriptor weights;
    TmaDescriptor inputs;
    const TokenTile* token_tiles;  // null without experts
    const int* progress;           // null without an addend
    Fp8Scales scales;
    Epilogue epilogue;
    int awaited_progress;
    int stages;
    int splits;
    int sharers;      // a power of two
    int await_tiles;  // the kernel just before this one writes `token_tiles`
};

constexpr int MATH_WARPS = BLOCK_N / 16;
constexpr int THREADS = (MATH_WARPS + 2) * 32;
constexpr int SUM_REGISTERS = WEIGHT_BITS == 8 ? BLOCK_M : BLOCK_M / 2;
constexpr bool EARLY_EPILOGUE = SUM_REGISTERS < (WEIGHT_BITS == 16 ? 112 : 32);  // are there registers to fetch into?
constexpr bool EARLY_ADDENDS = EARLY_EPILOGUE && BLOCK_M <= 32;
constexpr int SLABS_IN_FLIGHT = SUM_REGISTERS < 112 ? 1 : 0;  // while the next is expanded
constexpr int MAX_STAGES = 16;
constexpr int L2_AHEAD_BYTES = 4500000;  // what memory delivers between two kernels

// A step along k, in the 128-byte lines that the map of W counts.
constexpr int STEP_LINES = WEIGHT_BYTES / SLAB_ROW_BYTES / (WEIGHT_BITS == 4 ? STRIPS / 2 : BLOCK_N);

struct Ring {
    Barrier full[MAX_STAGES];
    Barrier empty[MAX_STAGES];  // in every block that shares x
};

INLINE uint2 grid_cell(const GemmArgs& args) {
    return in_patches({blockIdx.y, blockIdx.z}, {gridDim.y, gridDim.z}, args.token_tiles);
}

// This block's tile, its place in the cluster, and its steps along k.
struct Place {
    int split, sharer, tile;
    TokenTile tokens;
    RowTile rows;
    int first_step, steps;

    INLINE Place(const GemmArgs& args)
        : split(blockIdx.x / args.sharers),
          sharer(blockIdx.x % args.sharers),
          tile((INVARIANT ? grid_cell(args).x : blockIdx.y) * args.sharers + sharer),
          tokens(token_tile(args.epilogue, args.token_tiles, INVARIANT ? grid_cell(args).y : blockIdx.z)),
          rows(args.epilogue, tile, tokens.expert) {
        const int all_steps = ceil_div(args.epilogue.depth, SLABS * SLAB_WIDTH);
        first_step = all_steps * split / args.splits;
        steps = all_steps * (split + 1) / args.splits - first_step;
        if constexpr (INVARIANT) {
            first_step = segment_start(split, args.splits, args.epilogue.depth);
            steps = segment_start(split + 1, args.splits, args.epilogue.depth) - first_step;
        }
    }
};

// Expanding weights for many tokens keeps an SM busy, and the next kernel's blocks would slow it down.
// They are then let in only when this block has a ring's worth of steps left.
INLINE bool starts_next_late(const GemmArgs& args, const Place& place) {
    return WEIGHT_BITS < 16 && BLOCK_M > 16 && place.steps > 2 * args.stages;
}

// Run by one thread. The copy engine reads x from L2, where it lies before `progress` changes.
INLINE void wait_for_x(const GemmArgs& args) {
    if (!ADDENDS) return wait_for_inputs();
    while (*static_cast<const volatile int*>(args.progress) < args.awaited_progress) __nanosleep(40);
}

// Run by one thread.
INLINE void feed(const GemmArgs& args, const Place& place, Ring& ring, u32 tiles) {
    const bool only_reader = args.token_tiles ? BLOCK_M < 64 : gridDim.z == 1;
    const u64 weight_policy = only_reader ? read_once() : read_again();
    const u16 sharers = ((1 << args.sharers) - 1) << place.split * args.sharers;
    const int row = place.rows.first_output, part = place.rows.first_part;
    const auto line_of = [&](int step) { return (place.first_step + step) * STEP_LINES; };
    const auto copy_weights = [&](int step, int stage) {
        ring.full[stage].arrive_expecting(WEIGHT_BYTES + INPUT_BYTES);
        const u32 target = tiles + stage * STAGE_BYTES;
        if (WEIGHT_BITS == 4)
            copy_box(target, args.weights, line_of(step), row / (2 * STRIP), part, ring.full[stage], weight_policy);
        else copy_box(target, args.weights, row, part, line_of(step), ring.full[stage], weight_policy);
    };
    const auto copy_inputs = [&](int step, int stage) {
        const int slab = (place.first_step + step) * SLABS;
        const u32 target = tiles + stage * STAGE_BYTES + INPUTS_AT;
        if (args.sharers == 1)
            copy_box(target, args.inputs, place.tokens.first, 0, slab, ring.full[stage], read_again());
        else if ((step & (args.sharers - 1)) == place.sharer)
            broadcast_box(target, args.inputs, place.tokens.first, slab, ring.full[stage], sharers);
    };

    const int head_start = min(args.stages, place.steps);
    prefetch_map(args.inputs);
#pragma unroll 1
    for (int step = 0; step < head_start; ++step) copy_weights(step, step);
    // Once the ring is full, memory would idle until x arrives. So it brings one later step into L2.
    if (WEIGHT_BITS == 16 && BLOCK_M <= 128 && head_start < place.steps && gridDim.z == 1 &&
        gridDim.x * gridDim.y <= L2_AHEAD_BYTES / WEIGHT_BYTES)
        prefetch_box(args.weights, row, part, line_of((head_start + place.steps) / 2));
    wait_for_x(args);
#pragma unroll 1
    for (int step = 0; step < head_start; ++step) copy_inputs(step, step);

    RingCursor cursor;
#pragma unroll 1
    for (int step = head_start; step < place.steps; ++step, cursor.advance(args.stages)) {
        ring.empty[cursor.stage].wait(cursor.parity);
        copy_weights(step, cursor.stage);
        copy_inputs(step, cursor.stage);
        if (starts_next_late(args, place) && step + args.stages == place.steps) start_next_kernel();
    }
}

// Starts the products of COUNT slabs of a stage. A slab is expanded while the one
// before it is multiplied, unless the sums leave no registers for that.
template <int COUNT>
INLINE void start_products(float (&sums)[BLOCK_M / 2], const u8* stage, int first_slab, int strip, bool accumulate) {
    const Operand weights = Operand::at(shared_address(stage) + strip / 4 * 64 * SLAB_ROW_BYTES);
    const Operand inputs = Operand::at(shared_address(stage) + INPUTS_AT);
    pin(sums);
#pragma unroll
    for (int slab = first_slab; slab < first_slab + COUNT; ++slab) {
        u32 fragments[4][4];
        if constexpr (WEIGHT_BITS < 16) {
            if (slab > first_slab) {
                commit_products();
                await_products<SLABS_IN_FLIGHT>();
            }
            load_fragments(fragments, stage, strip, slab);
            pin(fragments);
        }
        if (WEIGHT_BITS < 16 || slab == first_slab) begin_products();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            const Operand b = inputs + (slab * BLOCK_M * SLAB_ROW_BYTES + k * 32);
            if constexpr (WEIGHT_BITS < 16) wgmma(sums, fragments[k], b, accumulate || slab > first_slab || k > 0);
            else wgmma(sums, weights + (slab * BLOCK_N * SLAB_ROW_BYTES + k * 32), b, true);
        }
    }
    commit_products();
}

// A stage's products. `scales` is for each of its units, with FP8. With quantised weights and very few
// tokens, wgmma cannot keep up with memory, so mma.sync does those. With plain weights the products
// may still be running on return, unless the stage is to be `refilled`.
INLINE void multiply_stage(float (&sums)[BLOCK_M / 2], const u8* stage, int strip, const float2* scales,
                           bool refilled) {
    if constexpr (INVARIANT && WEIGHT_BITS < 16 && BLOCK_M <= 16) {  // in the order of wgmma, below
#pragma unroll
        for (int unit = 0; unit < UNITS; ++unit) {
            float part[BLOCK_M / 2] = {};
#pragma unroll
            for (int slab = 2 * unit; slab < 2 * unit + 2; ++slab)
                multiply_slab(WEIGHT_BITS == 8 ? part : sums, stage, strip, slab);
            if (WEIGHT_BITS == 8) add_scaled(sums, part, scales[unit]);
        }
        __syncwarp();
    } else if constexpr (FLOAT_CODES && BLOCK_M <= 16) {
        float parts[SLABS][BLOCK_M / 2] = {};  // apart, so that the slabs' products overlap
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) multiply_slab(parts[slab], stage, strip, slab);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) add_scaled(sums, parts[slab], {1, 1});
        __syncwarp();
    } else if constexpr (WEIGHT_BITS == 4 && BLOCK_M <= 16) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) multiply_codes(sums, stage, strip, slab);
        __syncwarp();
    } else if constexpr (WEIGHT_BITS == 8 && BLOCK_M <= 16) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float part[BLOCK_M / 2] = {};  // of its own, so that the slabs' products overlap
            multiply_slab(part, stage, strip, slab);
            add_scaled(sums, part, scales[slab / 2]);
        }
        __syncwarp();
    } else if constexpr (WEIGHT_BITS == 8) {
#pragma unroll
        for (int unit = 0; unit < UNITS; ++unit) {
            float part[BLOCK_M / 2];
            start_products<2>(part, stage, 2 * unit, strip, false);
            await_products<0>();
            pin(part);
            add_scaled(sums, part, scales[unit]);
        }
    } else {
        start_products<SLABS>(sums, stage, 0, strip, true);
        if (WEIGHT_BITS < 16 || refilled) await_products<0>();
        pin(sums);
    }
}

// Waits for the products that `multiply_stage` left running.
INLINE void settle(float (&sums)[BLOCK_M / 2]) {
    if constexpr (WEIGHT_BITS == 16) {
        await_products<0>();
        pin(sums);
    }
}

// Run by each math warp, on its strip of 16 rows. It calls `near_end` once, when a few steps are left.
template <class NearEnd>
INLINE void multiply(float (&sums)[BLOCK_M / 2], const GemmArgs& args, const Place& place, Ring& ring, int strip,
                     NearEnd near_end) {
    constexpr int SCALES = WEIGHT_BITS == 8 ? UNITS : 0;
    const UnitScaler scaler(args.scales, place.rows, strip, args.epilogue.depth);
    float2 scales[SCALES + 1], next_scales[SCALES + 1];  // fetched a step ahead
    for (int i = 0; i < SCALES; ++i) next_scales[i] = scaler.fetch(place.first_step * UNITS + i);
#if BLOCK_SEGMENTS > 1
    EarlierSegments<BLOCK_M / 2> earlier;
    int segment = 0, next_segment = segment_start(1, BLOCK_SEGMENTS, args.epilogue.depth);
#endif
    RingCursor cursor;
#pragma unroll 1
    for (int step = 0; step < place.steps; ++step, cursor.advance(args.stages)) {
#if BLOCK_SEGMENTS > 1
        if (step == next_segment) {
            settle(sums);
            if (segment) earlier.add_to(sums);
            earlier.take(sums);
            next_segment = segment_start(++segment + 1, BLOCK_SEGMENTS, args.epilogue.depth);
        }
#endif
        for (int i = 0; i < SCALES; ++i) {
            scales[i] = next_scales[i];
            next_scales[i] = scaler.fetch((place.first_step + step + 1) * UNITS + i);
        }
        const bool refilled = step + args.stages < place.steps;
        if (step == max(place.steps - args.stages, 0)) near_end();
        ring.full[cursor.stage].wait(cursor.parity);
        multiply_stage(sums, tile_memory() + cursor.stage * STAGE_BYTES, strip, scales, refilled);
        // Only a stage that will be refilled is released. Nobody would wait for another arrival, and one
        // that reaches a block after it has exited is a fault.
        if (refilled && lane_index() < args.sharers)
            ring.empty[cursor.stage].arrive_in_block(place.split * args.sharers + lane_index());
    }
    settle(sums);
#if BLOCK_SEGMENTS > 1
    if (segment) earlier.add_to(sums);
#endif
}

// Adds up a batch's partial sums from all splits, with several reads in flight. Every read is used, so
// none is still under way when this block lets the others leave.
INLINE void gather_splits(float (&sums)[BATCH][4], const GemmArgs& args, const Place& place, u32 address, int tokens) {
    constexpr int AT_ONCE = BLOCK_M >= 128 ? 3 : 8 / BATCH;
    for (int first = 0; first < args.splits; first += AT_ONCE) {
        float4 parts[AT_ONCE][BATCH] = {};
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s)
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + s < args.splits && i < tokens)
                    parts[s][i] = load_from_block(address + i * PITCH * 4, (first + s) * args.sharers + place.sharer);
#pragma unroll
        for (int s = 0; s < AT_ONCE; ++s)
#pragma unroll
            for (int i = 0; i < BATCH; ++i) add(sums[i], parts[s][i]);
    }
}

#if ADDENDS && WEIGHT_BITS == 16 && BLOCK_M == 32
#define BOUNDS __maxnreg__(88)  // 96 would leave too few for a block of each kernel of lora.cu
#else
#define BOUNDS __launch_bounds__(THREADS, BLOCKS_PER_SM)
#endif

extern "C" __global__ void BOUNDS gemm(const __grid_constant__ GemmArgs args) {
    __shared__ Ring ring;
    __shared__ float scales[BLOCK_M];
    float* partial = reinterpret_cast<float*>(tile_memory());  // takes the ring's place at the end
    const u32 tiles = shared_address(partial);
    const int warp = warp_index();

    if (threadIdx.x < args.stages) {
        ring.full[threadIdx.x].init(1);
        ring.empty[threadIdx.x].init(MATH_WARPS * args.sharers);
        publish_barriers();
    }
    if (args.await_tiles) wait_for_inputs();  // so the next kernel may read the list as soon as it starts
    const Place place(args);
    if (!starts_next_late(args, place)) start_next_kernel();
    if (place.tokens.count == 0) {
        if (blockIdx.z == 0) wait_for_inputs();
        return;
    }
    if (WEIGHT_BITS == 8 && warp < MATH_WARPS) {
        const UnitScaler scaler(args.scales, place.rows, warp, args.epilogue.depth);
        scaler.prefetch(place.first_step * UNITS, place.steps * UNITS);
    }
    TileFinisher finisher(args.epilogue, place.tile, place.tokens, place.split, args.splits);
    if (EARLY_EPILOGUE) finisher.fetch_constants(place.rows.first_part);
    else finisher.prefetch_constants(place.rows.first_part);
    if (args.sharers > 1) sync_cluster();
    else __syncthreads();

    if (warp == MATH_WARPS) {
        if (lane_index() == 0) feed(args, place, ring, tiles);
        __syncwarp();
    }
    const float damping = warp == MATH_WARPS + 1 ? find_damping(args.epilogue) : 1;
    const auto await_terms = [&] {
        wait_for_inputs();
        if (EARLY_EPILOGUE) finisher.fetch_residuals(finisher.token);
        if (EARLY_ADDENDS) finisher.fetch_addends(finisher.token);
    };
    const bool beside_addend = ADDENDS && warp < MATH_WARPS && place.steps;
    if (!beside_addend) await_terms();
    if (warp == MATH_WARPS + 1) find_token_scales(args.epilogue, place.tokens, damping, scales);
    if (warp < MATH_WARPS) {
        float sums[BLOCK_M / 2] = {};
        multiply(sums, args, place, ring, warp, [&] {
            if (EARLY_ADDENDS && beside_addend) await_terms();
        });
        if (!EARLY_ADDENDS && beside_addend) await_terms();
        wait_at(1, THREADS);  // no warp still reads the ring
        stage_sums(partial, warp * STRIP, sums);
    } else {
        wait_at(1, THREADS);  // so that every warp meets the same barriers, which racecheck can follow
    }
    if (!EARLY_EPILOGUE) finisher.fetch_constants(place.rows.first_part);
    if (!EARLY_EPILOGUE) finisher.fetch_residuals(finisher.token);
    if (!EARLY_ADDENDS) finisher.fetch_addends(finisher.token);

    if (args.splits == 1) {
        __syncthreads();
        finisher.finish(scales, [&](float (&totals)[BATCH][4], int index, int tokens) {
            add_partials(totals, partial + index, tokens);
        });
    } else {
        sync_cluster();
        finisher.finish(scales, [&](float (&totals)[BATCH][4], int index, int tokens) {
            gather_splits(totals, args, place, tiles + index * 4, tokens);
        });
    }
    if (gridDim.x > 1) leave_cluster_together();
}
