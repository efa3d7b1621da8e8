// y = x Wᵀ for few tokens, with the instructions of sm_80.
//
// Like hopper.cu it computes yᵀ = W xᵀ. Without clusters, splits meet in global memory: each leaves its
// partial sums there, and the last to arrive adds all of them in order and finishes the tile.
//
// Grid: (tiles of BLOCK_N rows, tiles of BLOCK_M tokens, splits of k).
// Block: a band is BAND_STRIPS strips of 16 rows, and BAND_WARPS warps take its slabs in turn. A taller band reads x
// from shared memory less often. All warps fill a ring of stages, each SLABS slabs of W and of x.
//
// With INVARIANT there are no splits and two warps to a band, so every tile has the same sums.
#include "gemm/weights.cuh"

struct GemmArgs {
    const void* weights;
    const Half* inputs;
    const TokenTile* token_tiles;  // null without experts
    float* split_sums;             // [tile][split][BLOCK_M][PITCH]
    int* arrivals;                 // [tile], zero between kernels
    Fp8Scales scales;
    Epilogue epilogue;
};

constexpr int BANDS = STRIPS / BAND_STRIPS;
constexpr int THREADS = BANDS * BAND_WARPS * 32;
constexpr int TURNS = SLABS / BAND_WARPS;  // a warp's slabs in a stage
constexpr int TILE_SUMS = BLOCK_M * PITCH;
constexpr bool EARLY_EPILOGUE = BAND_STRIPS * BLOCK_M < 64;  // are there registers to fetch into?
static_assert(SLABS % BAND_WARPS == 0 && (!INVARIANT || BAND_WARPS == 2) && (WEIGHT_BITS != 8 || BAND_STRIPS == 1));

// A thread's share of copying TILE_ROWS rows into the ring, CHUNKS chunks of each in a step. Its addresses are
// worked out once, or they would take as many instructions as the products.
template <int TILE_ROWS, int CHUNKS, int STEP_CHUNKS = CHUNKS>
struct TileCopier {
    static constexpr int COPIES = ceil_div(TILE_ROWS * CHUNKS, THREADS), SKIPPED = -1;
    const uint4* sources[COPIES];
    int targets[COPIES];
    int ends[COPIES];  // the step from which it writes zeros, or SKIPPED

    // `source(row, chunk)` counts chunks, and is negative for a missing row. Such a row becomes zeros with `blanks`,
    // and is otherwise left as it is. `target` counts bytes, and a whole row has `width` chunks.
    template <class Source, class Target>
    INLINE TileCopier(const void* matrix, int width, int first_step, bool blanks, Source source, Target target) {
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const u32 i = copy * THREADS + threadIdx.x, row = i / CHUNKS, chunk = i % CHUNKS;
            const i64 first = source(row, chunk);
            sources[copy] = static_cast<const uint4*>(matrix) + max(first, 0ll) + first_step * STEP_CHUNKS;
            targets[copy] = target(row, chunk);
            ends[copy] = row >= TILE_ROWS ? SKIPPED
                         : first >= 0     ? ceil_div(width - chunk, CHUNKS)
                         : blanks         ? 0
                                          : SKIPPED;
            asm volatile("" : "+r"(targets[copy]), "+r"(ends[copy]));  // or the compiler would work them out again
        }
    }

    // The steps must come in order.
    INLINE void start(u32 stage, int step) {
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            if (ends[copy] != SKIPPED) copy_chunk(stage + targets[copy], sources[copy], step < ends[copy] ? 16 : 0);
            sources[copy] += STEP_CHUNKS;
        }
    }
};

INLINE auto weight_copier(const GemmArgs& args, const RowTile& rows, int first_step) {
    const int depth = args.epilogue.depth, units = ceil_div(depth, UNIT);
#if WEIGHT_BITS == 4  // a row is a strip's records, which alternate with those of its neighbour
    constexpr int RECORD_CHUNKS = sizeof(Record) / 16, CHUNKS = UNITS * RECORD_CHUNKS;
    const auto place = [](u32 strip, u32 chunk, u32 units) {
        return i64(record_index(strip, chunk / RECORD_CHUNKS, units)) * RECORD_CHUNKS + chunk % RECORD_CHUNKS;
    };
    const auto source = [&](int strip, int chunk) {
        const int row = rows.source(strip * STRIP);
        return row < 0 ? -1 : place(row / STRIP, chunk, units);
    };
    const auto target = [&](int strip, int chunk) { return place(strip, chunk, UNITS) * 16; };
    return TileCopier<STRIPS, CHUNKS, 2 * CHUNKS>(args.weights, units * RECORD_CHUNKS, first_step, true, source,
                                                  target);
#else
    const int width = WEIGHT_BITS == 8 ? units * UNIT / 16 : depth / 8;
    return TileCopier<BLOCK_N, SLABS * WEIGHT_BITS / 2>(
        args.weights, width, first_step, true,
        [&](int row, int chunk) { return rows.source(row) < 0 ? -1 : i64(rows.source(row)) * width + chunk; },
        [](int row, int chunk) { return tile_offset(row, chunk, BLOCK_N); });
#endif
}

INLINE auto input_copier(const GemmArgs& args, const TokenTile& tokens, int first_step) {
    const int width = args.epilogue.depth / 8;
    return TileCopier<BLOCK_M, SLABS * 8>(
        args.inputs, width, first_step, false,
        [&](int row, int chunk) { return row < tokens.count ? i64(tokens.first + row) * width + chunk : -1; },
        [](int row, int chunk) { return INPUTS_AT + tile_offset(row, chunk, BLOCK_M); });
}

// `scale` is that of the slab's unit, with FP8.
INLINE void multiply(float (&sums)[BAND_STRIPS][BLOCK_M / 2], const u8* stage, int strip, int slab, float2 scale) {
    if constexpr (WEIGHT_BITS == 8) {
        float unscaled[BLOCK_M / 2] = {};
        multiply_slab(unscaled, stage, strip, slab);
        add_scaled(sums[0], unscaled, scale);
    } else if constexpr (WEIGHT_BITS == 4 && !FLOAT_CODES && !INVARIANT && BLOCK_M == 8) {
#pragma unroll
        for (int i = 0; i < BAND_STRIPS; ++i) multiply_codes(sums[i], stage, strip + i, slab);
    } else {
        multiply_slab<BAND_STRIPS>(sums[0], stage, strip, slab);
    }
}

// Leaves the total of a block's warps in `target`. True in the block that is the last of its tile to do so.
INLINE bool share_sums(const float* partials, int tokens, float* target, int* arrivals) {
    for (int i = threadIdx.x * 4; i < tokens * PITCH; i += THREADS * 4) {
        float sum[4] = {};
#pragma unroll
        for (int warp = 0; warp < BAND_WARPS; ++warp)
            add(sum, *reinterpret_cast<const float4*>(partials + warp * TILE_SUMS + i));
        *reinterpret_cast<float4*>(target + i) = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(arrivals, gridDim.z) == gridDim.z - 1);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) gemm(const __grid_constant__ GemmArgs args) {
    __shared__ float scales[BLOCK_M];
    u8* ring = tile_memory();
    float* partials = reinterpret_cast<float*>(ring);  // take the ring's place at the end
    const int strip = warp_index() % BANDS * BAND_STRIPS, first_slab = warp_index() / BANDS;
    const int split = blockIdx.z, splits = gridDim.z, steps = ceil_div(args.epilogue.depth, SLABS * SLAB_WIDTH);
    const int first_step = steps * split / splits, end_step = steps * (split + 1) / splits;

    if (args.token_tiles) wait_for_inputs();  // the kernel before may have listed them
    start_next_kernel();
    uint2 cell = {blockIdx.x, blockIdx.y};
    if (INVARIANT) cell = in_patches(cell, {gridDim.x, gridDim.y}, args.token_tiles);
    const TokenTile tokens = token_tile(args.epilogue, args.token_tiles, cell.y);
    if (tokens.count == 0) return;
    const RowTile rows(args.epilogue, cell.x, tokens.expert);
    auto weights = weight_copier(args, rows, first_step);
    auto inputs = input_copier(args, tokens, first_step);
    const u32 first_stage = shared_address(ring);
#pragma unroll 1
    for (int i = 0; i < min(STAGES - 1, end_step - first_step); ++i)  // these do not wait for x
        if (DEPENDENT_LAUNCH) weights.start(first_stage + i * STAGE_BYTES, first_step + i);
    wait_for_inputs();
    const auto fetch = [&](int step, int stage_at, bool with_weights) {
        if (step < end_step && with_weights) weights.start(first_stage + stage_at, step);
        if (step < end_step) inputs.start(first_stage + stage_at, step);
        commit_copies();
    };
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) fetch(first_step + i, i * STAGE_BYTES, !DEPENDENT_LAUNCH);
    TileFinisher finisher(args.epilogue, cell.x, tokens, 0, 1);
    const auto prepare_epilogue = [&] {
        finisher.fetch_constants(rows.first_part), finisher.fetch_residuals(finisher.token);
    };
    if (EARLY_EPILOGUE) prepare_epilogue();
    if (warp_index() == 0) find_token_scales(args.epilogue, tokens, find_damping(args.epilogue), scales);

    const UnitScaler scaler(args.scales, rows, strip, args.epilogue.depth);
    float sums[BAND_STRIPS][BLOCK_M / 2] = {};
    int stage_at = 0, free_at = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
        const auto slab_of = [&](int turn) { return first_slab + turn * BAND_WARPS; };
        float2 unit_scales[TURNS] = {};
#pragma unroll
        for (int turn = 0; WEIGHT_BITS == 8 && turn < TURNS; ++turn)
            unit_scales[turn] = scaler.fetch(step * UNITS + slab_of(turn) / 2);
        await_copies<STAGES - 2>();
        __syncthreads();  // this step's stage is in, and the last one's is free
        fetch(step + STAGES - 1, free_at, true);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            multiply(sums, ring + stage_at, strip, slab_of(turn), unit_scales[turn]);
        free_at = stage_at;
        stage_at = stage_at == (STAGES - 1) * STAGE_BYTES ? 0 : stage_at + STAGE_BYTES;
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < BAND_STRIPS; ++i) stage_sums(partials + first_slab * TILE_SUMS, (strip + i) * STRIP, sums[i]);
    if (!EARLY_EPILOGUE) prepare_epilogue();
    __syncthreads();
    const int tile = cell.y * gridDim.x + cell.x;
    float* split_sums = args.split_sums + tile * splits * TILE_SUMS;
    if (splits > 1 && !share_sums(partials, tokens.count, split_sums + split * TILE_SUMS, args.arrivals + tile)) return;
    const float* terms = splits > 1 ? split_sums : partials;
    finisher.fetch_addends(finisher.token);
    finisher.finish(scales, [&](float (&totals)[BATCH][4], int index, int count) {
        gather_partials(totals, terms + index, splits > 1 ? splits : BAND_WARPS, count);
    });
}
