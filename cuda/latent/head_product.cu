// A product with a matrix for each head: out[token][head] = x[token][head] W[head], over DEPTH inputs.
// It carries queries into the latent space, and mixes of latents out of it. With INPUTS_DOWN, inputs
// run down the rows of the matrix in memory, and otherwise along them.
//
// Grid: (runs of COLUMNS outputs, heads, runs of tokens).
// Block: it keeps its part of the matrix in shared memory, and a warp takes 16 tokens at a time.
#include "latent/fragments.cuh"
#include "latent/work.cuh"

struct ProductArgs {
    const Half* x;        // [tokens][heads][x_width]
    const Half* weights;  // [heads][head_rows][LATENT_DIM], from the first row of this product on
    Half* out;            // [tokens][heads][out_width]
    int tokens;
    int x_width;
    int out_width;
    int head_rows;
};

constexpr int WARPS = 8;
constexpr int COLUMNS = 64;
constexpr int TILE_ROWS = INPUTS_DOWN ? DEPTH : COLUMNS;
constexpr int ROW_CHUNKS = (INPUTS_DOWN ? COLUMNS : DEPTH) / 8;

extern "C" __global__ void __launch_bounds__(WARPS * 32) head_product(const __grid_constant__ ProductArgs args) {
    const int first_column = blockIdx.x * COLUMNS, head = blockIdx.y, heads = gridDim.y, lane = lane_index();
    const Half* matrix =
        args.weights + i64(head) * args.head_rows * LATENT_DIM + first_column * (INPUTS_DOWN ? 1 : LATENT_DIM);
    const u32 tile = shared_address(tile_memory());
    // A quantised matrix is expanded before `prepare_latents`, which lets no later kernel start until that has ended.
    for (int i = threadIdx.x; i < TILE_ROWS * ROW_CHUNKS; i += WARPS * 32) {
        const int row = i / ROW_CHUNKS, chunk = i % ROW_CHUNKS;
        copy_chunk(tile + tile_offset(row, chunk, TILE_ROWS), matrix + row * LATENT_DIM + chunk * 8, 16);
    }
    commit_copies();
    take_turn();
    await_copies<0>();
    __syncthreads();

    for (int first = (blockIdx.z * WARPS + warp_index()) * 16; first < args.tokens; first += gridDim.z * WARPS * 16) {
        const auto row_of = [&](int half) {
            return i64(min(first + lane / 4 + 8 * half, args.tokens - 1)) * heads + head;
        };
        u32 a[DEPTH / 16][4];
        load_fragments(a, args.x + row_of(0) * args.x_width, args.x + row_of(1) * args.x_width);
        float sums[COLUMNS / 2] = {};
#pragma unroll
        for (int k = 0; k < DEPTH / 16; ++k)
#pragma unroll
            for (int n = 0; n < COLUMNS / 16; ++n) {
                u32 b[4];
                if (INPUTS_DOWN) load_b_down(b, tile, TILE_ROWS, 16 * k, 2 * n);
                else load_b(b, tile, TILE_ROWS, 16 * n, 2 * k);
                mma(sums + 8 * n, a[k], b[0], b[1]);
                mma(sums + 8 * n + 4, a[k], b[2], b[3]);
            }
#pragma unroll
        for (int half = 0; half < 2; ++half)
            store_row(sums, half, 1, args.out + row_of(half) * args.out_width + first_column,
                      first + lane / 4 + 8 * half < args.tokens);
    }
}
