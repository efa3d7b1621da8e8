// y = x Wᵀ for few tokens, with the instructions of sm_80.
//
// Like hopper.cu it computes yᵀ = W xᵀ. Without clusters, k is split inside the block instead, and
// tiles are short so that there are enough of them.
//
// Grid: (1, tiles of TOKENS tokens, tiles of ROWS rows).
// Block: four warps. All of them fill a ring of stages, each SLABS slabs of W and of x. Warp w
// multiplies columns 16w .. 16w + 15 of every slab, for the whole tile.
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "gemm/epilogue.cuh"

struct GemmArgs {
    const Half* weights;
    const Half* inputs;
    Epilogue epilogue;
};

constexpr int WARPS = 4;
constexpr int WEIGHT_BYTES = SLABS * ROWS * SLAB_ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + SLABS * TOKENS * SLAB_ROW_BYTES;

// Starts copying a tile whose row r is row `source_row(r)` of the matrix, or zeros if that is -1.
template <int TILE_ROWS, class SourceRow>
INLINE void copy_tile(u32 tile, const Half* matrix, int depth, int step, SourceRow source_row) {
#pragma unroll
    for (int i = threadIdx.x; i < TILE_ROWS * SLABS * 8; i += WARPS * 32) {
        const int row = i / (SLABS * 8), chunk = i % (SLABS * 8);
        const int column = step * SLABS * SLAB_WIDTH + chunk * 8;
        const bool present = source_row(row) >= 0 && column < depth;
        copy_chunk(tile + tile_offset(row, chunk, TILE_ROWS), matrix + (present ? i64(source_row(row)) * depth + column : 0),
                   present);
    }
}

INLINE void copy_stage(const GemmArgs& args, u32 tiles, int step) {
    const Epilogue& e = args.epilogue;
    const u32 stage = tiles + step % STAGES * STAGE_BYTES;
    const int width = e.mode == GATE ? ROWS / 2 : ROWS;
    copy_tile<ROWS>(stage, args.weights, e.depth, step, [&](int row) {
        const bool up = row >= width;
        const int output = blockIdx.z * width + row - up * width;
        return output < e.outputs ? output + up * e.outputs : -1;
    });
    copy_tile<TOKENS>(stage + WEIGHT_BYTES, args.inputs, e.depth, step, [&](int row) {
        const int token = blockIdx.y * TOKENS + row;
        return token < e.tokens ? token : -1;
    });
}

INLINE void multiply_slab(float (&sums)[ROWS / 16][TOKENS / 2], u32 stage, int first_chunk) {
    const int lane = lane_index();
    u32 a[ROWS / 16][4];
#pragma unroll
    for (int m = 0; m < ROWS / 16; ++m)
        load_matrices(a[m], stage + tile_offset(m * 16 + lane % 16, first_chunk + lane / 16, ROWS));
#pragma unroll
    for (int n = 0; n < TOKENS / 16; ++n) {
        u32 b[4];
        load_matrices(b, stage + WEIGHT_BYTES +
                             tile_offset(n * 16 + lane / 16 * 8 + lane % 8, first_chunk + lane / 8 % 2, TOKENS));
#pragma unroll
        for (int m = 0; m < ROWS / 16; ++m) {
            mma(sums[m] + n * 8, a[m], b[0], b[1]);
            mma(sums[m] + n * 8 + 4, a[m], b[2], b[3]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) gemm(const __grid_constant__ GemmArgs args) {
    __shared__ float scales[TOKENS];
    float* partials = reinterpret_cast<float*>(tile_memory());  // take the ring's place at the end
    const u32 tiles = shared_address(partials);
    const int warp = warp_index(), steps = ceil_div(args.epilogue.depth, SLABS * SLAB_WIDTH);

    TileFinisher finisher(args.epilogue, blockIdx.z, blockIdx.y * TOKENS, 0, 1);
    take_turn();
    for (int step = 0; step < STAGES - 1; ++step) {
        if (step < steps) copy_stage(args, tiles, step);
        commit_copies();
    }
    finisher.fetch_residuals(finisher.token);
    if (warp == 0) find_token_scales(args.epilogue, blockIdx.y * TOKENS, scales);

    float sums[ROWS / 16][TOKENS / 2] = {};
    for (int step = 0; step < steps; ++step) {
        await_copies<STAGES - 2>();
        __syncthreads();  // this step's stage is in, and the last step's is free
        if (step + STAGES - 1 < steps) copy_stage(args, tiles, step + STAGES - 1);
        commit_copies();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            multiply_slab(sums, tiles + step % STAGES * STAGE_BYTES, slab * 8 + warp * 2);
    }

    __syncthreads();
#pragma unroll
    for (int m = 0; m < ROWS / 16; ++m) stage_sums(partials + warp * TOKENS * PITCH, m * 16, sums[m]);
    __syncthreads();
    finisher.finish(scales, [&](float(&totals)[BATCH][4], int index) {
        for (int w = 0; w < WARPS; ++w) add_partials(totals, partials + w * TOKENS * PITCH + index);
    });
}
