// y = x Wᵀ for few tokens, with the instructions of sm_80.
//
// Like hopper.cu it computes yᵀ = W xᵀ. Without clusters, k is split inside the block instead, and
// tiles are short so that there are enough of them.
//
// Grid: (tiles of BLOCK_N rows, tiles of BLOCK_M tokens).
// Block: two warps to a strip of 16 rows. All of them fill a ring of stages, each two slabs of W and of x. A warp
// multiplies its strip by one slab of every stage. So every tile has the same sums, which INVARIANT relies on.
#include "gemm/weights.cuh"

struct GemmArgs {
    const void* weights;
    const Half* inputs;
    const TokenTile* token_tiles;  // null without experts
    Fp8Scales scales;
    Epilogue epilogue;
};

constexpr int THREADS = STRIPS * SLABS * 32;
static_assert(SLABS == 2);

// Starts copying CHUNKS chunks of each row, from chunk `first` on, out of a matrix of `width` chunks.
// Row r of the tile is row `source(r)` of the matrix, or zeros if that is -1.
template <int TILE_ROWS, int CHUNKS, class Source, class Offset>
INLINE void copy_tile(u32 tile, const void* matrix, int width, int first, Source source, Offset offset) {
#pragma unroll
    for (int i = threadIdx.x; i < TILE_ROWS * CHUNKS; i += THREADS) {
        const int row = i / CHUNKS, chunk = i % CHUNKS;
        const bool present = source(row) >= 0 && first + chunk < width;
        copy_chunk(tile + offset(row, chunk),
                   static_cast<const uint4*>(matrix) + (present ? i64(source(row)) * width + first + chunk : 0),
                   present * 16);
    }
}

INLINE void copy_weights(const GemmArgs& args, const RowTile& rows, u32 stage, int unit) {
    const int depth = args.epilogue.depth, units = ceil_div(depth, UNIT);
    if constexpr (WEIGHT_BITS == 4) {
        constexpr int CHUNKS = sizeof(Record) / 16;
        copy_tile<STRIPS, CHUNKS>(
            stage, args.weights, CHUNKS, 0,
            [&](int strip) {
                const int row = rows.source(strip * STRIP);
                return row < 0 ? -1 : int(record_index(row / STRIP, unit, units));
            },
            [](int strip, int chunk) { return (strip * CHUNKS + chunk) * 16; });
    } else {
        constexpr int CHUNKS = UNIT * WEIGHT_BITS / 128;
        copy_tile<BLOCK_N, CHUNKS>(
            stage, args.weights, WEIGHT_BITS == 8 ? units * CHUNKS : depth / 8, unit * CHUNKS,
            [&](int row) { return rows.source(row); },
            [](int row, int chunk) { return tile_offset(row, chunk, BLOCK_N); });
    }
}

INLINE void copy_inputs(const GemmArgs& args, const TokenTile& tokens, u32 stage, int unit) {
    copy_tile<BLOCK_M, UNIT / 8>(
        stage + INPUTS_AT, args.inputs, args.epilogue.depth / 8, unit * UNIT / 8,
        [&](int row) { return row < tokens.count ? tokens.first + row : -1; },
        [](int row, int chunk) { return tile_offset(row, chunk, BLOCK_M); });
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm(const __grid_constant__ GemmArgs args) {
    __shared__ float scales[BLOCK_M];
    u8* ring = tile_memory();
    float* partials = reinterpret_cast<float*>(ring);  // take the ring's place at the end
    const int strip = warp_index() % STRIPS, slab = warp_index() / STRIPS, units = ceil_div(args.epilogue.depth, UNIT);

    if (args.token_tiles) wait_for_inputs();  // the kernel before may have listed them
    start_next_kernel();
    const uint2 cell = in_patches({blockIdx.x, blockIdx.y}, {gridDim.x, gridDim.y}, args.token_tiles);
    const TokenTile tokens = token_tile(args.epilogue, args.token_tiles, INVARIANT ? cell.y : blockIdx.y);
    if (tokens.count == 0) return;
    const RowTile rows(args.epilogue, INVARIANT ? cell.x : blockIdx.x, tokens.expert);
    const auto stage_of = [&](int unit) { return shared_address(ring) + unit % STAGES * STAGE_BYTES; };
    constexpr int HEAD_START = DEPENDENT_LAUNCH ? STAGES - 1 : 0;  // units whose weights do not wait for x
    for (int unit = 0; unit < min(HEAD_START, units); ++unit) copy_weights(args, rows, stage_of(unit), unit);
    wait_for_inputs();
    const auto fetch = [&](int unit) {
        if (HEAD_START <= unit && unit < units) copy_weights(args, rows, stage_of(unit), unit);
        if (unit < units) copy_inputs(args, tokens, stage_of(unit), unit);
        commit_copies();
    };
    for (int unit = 0; unit < STAGES - 1; ++unit) fetch(unit);
    TileFinisher finisher(args.epilogue, INVARIANT ? cell.x : blockIdx.x, tokens, 0, 1);
    finisher.fetch_constants(rows.first_part);
    finisher.fetch_residuals(finisher.token);
    if (warp_index() == 0) find_token_scales(args.epilogue, tokens, find_damping(args.epilogue), scales);

    const UnitScaler scaler(args.scales, rows, strip, args.epilogue.depth);
    float sums[BLOCK_M / 2] = {};
    for (int unit = 0; unit < units; ++unit) {
        const float2 scale = WEIGHT_BITS == 8 ? scaler.fetch(unit) : float2{};
        await_copies<STAGES - 2>();
        __syncthreads();  // this unit's stage is in, and the last one's is free
        fetch(unit + STAGES - 1);
        float unscaled[BLOCK_M / 2] = {};
        multiply_slab(WEIGHT_BITS == 8 ? unscaled : sums, ring + unit % STAGES * STAGE_BYTES, strip, slab);
        if (WEIGHT_BITS == 8) add_scaled(sums, unscaled, scale);
    }

    __syncthreads();
    stage_sums(partials + slab * BLOCK_M * PITCH, strip * STRIP, sums);
    __syncthreads();
    finisher.finish(scales, [&](float (&totals)[BATCH][4], int index, int count) {
        add_partials(totals, partials + index, count);
        add_partials(totals, partials + BLOCK_M * PITCH + index, count);
    });
}
