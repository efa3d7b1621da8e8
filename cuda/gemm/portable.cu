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
constexpr int BLOCKS_PER_SM = (BLOCK_M <= 16                 ? 768
                               : BAND_STRIPS * BLOCK_M < 128 ? 512
                                                             : 256) /
                              THREADS;  // bounds the registers
constexpr int TILE_SUMS = BLOCK_M * PITCH;
constexpr bool EARLY_EPILOGUE = BAND_STRIPS * BLOCK_M < 64;  // are there registers to fetch into?
static_assert(SLABS % BAND_WARPS == 0 && (!INVARIANT || BAND_WARPS == 2) && (WEIGHT_BITS != 8 || BAND_STRIPS == 1));

// A thread's share of copying TILE_ROWS rows into the ring, CHUNKS chunks of each in a step.
template <int TILE_ROWS, int CHUNKS>
struct TileCopier {
    static constexpr int COPIES = ceil_div(TILE_ROWS * CHUNKS, THREADS);
    const uint4* corner;
    int width;            // the chunks in a whole row
    int sources[COPIES];  // from the corner, in step 0
    int targets[COPIES];

    // `source(row, chunk)` counts chunks, and is negative for a row that is missing. `target` counts bytes.
    template <class Source, class Target>
    INLINE TileCopier(const void* matrix, int width, Source source, Target target)
        : corner(static_cast<const uint4*>(matrix) + source(0, 0)), width(width) {
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const u32 i = copy * THREADS + threadIdx.x;
            sources[copy] = i < TILE_ROWS * CHUNKS ? max(source(i / CHUNKS, i % CHUNKS) - source(0, 0), -1ll) : -1;
            targets[copy] = target(i / CHUNKS, i % CHUNKS);
        }
    }

    // It writes zeros past a row's end, and with `blanks`, for missing rows.
    INLINE void start(u32 stage, int step, int step_chunks, bool blanks) const {
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const u32 i = copy * THREADS + threadIdx.x;
            const bool present = sources[copy] >= 0 && step * CHUNKS + i % CHUNKS < width;
            if (blanks ? i < TILE_ROWS * CHUNKS : sources[copy] >= 0)
                copy_chunk(stage + targets[copy], corner + (present ? sources[copy] + step * step_chunks : 0),
                           present * 16);
        }
    }
};

constexpr int RECORD_CHUNKS = sizeof(Record) / 16;
constexpr int STEP_CHUNKS = WEIGHT_BITS == 4 ? 2 * UNITS * RECORD_CHUNKS : SLABS * WEIGHT_BITS / 2;  // of a row of W

INLINE auto weight_copier(const GemmArgs& args, const RowTile& rows) {
    const int depth = args.epilogue.depth, units = ceil_div(depth, UNIT);
    if constexpr (WEIGHT_BITS == 4) {
        const auto place = [](u32 strip, u32 chunk, u32 units) {
            return i64(record_index(strip, chunk / RECORD_CHUNKS, units)) * RECORD_CHUNKS + chunk % RECORD_CHUNKS;
        };
        const auto source = [&](int strip, int chunk) {
            const int row = rows.source(strip * STRIP);
            return row < 0 ? -1 : place(row / STRIP, chunk, units);
        };
        return TileCopier<STRIPS, STEP_CHUNKS / 2>(
            args.weights, units * RECORD_CHUNKS, source,
            [&](int strip, int chunk) { return place(strip, chunk, UNITS) * 16; });
    } else {
        const int width = WEIGHT_BITS == 8 ? units * UNIT / 16 : depth / 8;
        return TileCopier<BLOCK_N, STEP_CHUNKS>(
            args.weights, width,
            [&](int row, int chunk) { return rows.source(row) < 0 ? -1 : i64(rows.source(row)) * width + chunk; },
            [](int row, int chunk) { return tile_offset(row, chunk, BLOCK_N); });
    }
}

INLINE auto input_copier(const GemmArgs& args, const TokenTile& tokens) {
    const int width = args.epilogue.depth / 8;
    return TileCopier<BLOCK_M, SLABS * 8>(
        args.inputs, width,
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
    const auto weights = weight_copier(args, rows);
    const auto inputs = input_copier(args, tokens);
    const auto stage_at = [&](int step) { return u32(step) % STAGES * STAGE_BYTES; };
    const auto copy_weights = [&](int step) {
        weights.start(shared_address(ring) + stage_at(step), step, STEP_CHUNKS, true);
    };
    const int unfetched = min(first_step + (DEPENDENT_LAUNCH ? STAGES - 1 : 0), end_step);
    for (int step = first_step; step < unfetched; ++step) copy_weights(step);  // these do not wait for x
    wait_for_inputs();
    const auto fetch = [&](int step) {
        if (unfetched <= step && step < end_step) copy_weights(step);
        if (step < end_step) inputs.start(shared_address(ring) + stage_at(step), step, SLABS * 8, false);
        commit_copies();
    };
#pragma unroll 1
    for (int step = first_step; step < first_step + STAGES - 1; ++step) fetch(step);
    TileFinisher finisher(args.epilogue, cell.x, tokens, 0, 1);
    const auto prepare_epilogue = [&] {
        finisher.fetch_constants(rows.first_part), finisher.fetch_residuals(finisher.token);
    };
    if (EARLY_EPILOGUE) prepare_epilogue();
    if (warp_index() == 0) find_token_scales(args.epilogue, tokens, find_damping(args.epilogue), scales);

    const UnitScaler scaler(args.scales, rows, strip, args.epilogue.depth);
    float sums[BAND_STRIPS][BLOCK_M / 2] = {};
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
        const auto slab_of = [&](int turn) { return first_slab + turn * BAND_WARPS; };
        float2 unit_scales[TURNS] = {};
#pragma unroll
        for (int turn = 0; WEIGHT_BITS == 8 && turn < TURNS; ++turn)
            unit_scales[turn] = scaler.fetch(step * UNITS + slab_of(turn) / 2);
        await_copies<STAGES - 2>();
        __syncthreads();  // this step's stage is in, and the last one's is free
        fetch(step + STAGES - 1);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            multiply(sums, ring + stage_at(step), strip, slab_of(turn), unit_scales[turn]);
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
    finisher.finish(scales, [&](float (&totals)[BATCH][4], int index, int count) {
        gather_partials(totals, terms + index, splits > 1 ? splits : BAND_WARPS, count);
    });
}
