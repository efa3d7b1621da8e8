// Latent attention with the instructions of sm_80, for prefill and decode. job.cuh has the grid.
//
// Block: a warp owns 16 rows in one of four slices of the cell, which has a quarter of the latent and a
// quarter of the rotated key. All warps copy the next step's cells while they attend to the current ones.
#include "latent/job.cuh"

constexpr int SLICES = 4;
constexpr int ROW_WARPS = JOB_ROWS / 16;
constexpr int WARPS = SLICES * ROW_WARPS;
constexpr int SLICE_DIM = LATENT_DIM / SLICES;

extern "C" __global__ void __launch_bounds__(WARPS * 32) attend_latents(const __grid_constant__ AttendArgs args) {
    const LatentJob job(args);
    take_turn();
    if (job.rows <= 0) return;

    const int own_row = warp_index() % ROW_WARPS * 16, slice = warp_index() / ROW_WARPS, g = own_row + lane_index() / 4;
    const int first_dim = slice * SLICE_DIM, rotated_dim = LATENT_DIM + slice * 16;
    const auto tile_of = [&](int step) { return shared_address(tile_memory()) + step % 2 * TILE_BYTES; };
    float4* exchange = reinterpret_cast<float4*>(tile_memory() + 2 * TILE_BYTES);
    if (job.begin < job.end) job.fetch<WARPS * 32>(job.begin, tile_of(job.begin));

    u32 queries[SLICE_DIM / 16][4], rotated[1][4];
    load_fragments(queries, job.row(g) + first_dim, job.row(g + 8) + first_dim);
    load_fragments(rotated, job.row(g) + rotated_dim, job.row(g + 8) + rotated_dim);
    const int positions[2] = {job.position(g), job.position(g + 8)};
    float output[SLICE_DIM / 2] = {};
    OnlineSoftmax softmax;

    for (int step = job.begin; step < job.end; ++step) {
        await_copies<0>();
        __syncthreads();  // this tile is in, and the one before is free
        if (step + 1 < job.end) job.fetch<WARPS * 32>(step + 1, tile_of(step + 1));
        const auto multiply = [&](float* sums, const u32(&a)[4], const u32(&b)[4]) {
            mma(sums, a, b[0], b[1]);
            mma(sums + 4, a, b[2], b[3]);
        };

        float scores[STEP_KEYS / 2] = {};
        u32 b[4];
#pragma unroll
        for (int n = 0; n < STEP_KEYS / 16; ++n) {
#pragma unroll
            for (int d = 0; d < SLICE_DIM / 16; ++d) {
                load_b(b, tile_of(step), STEP_KEYS, 16 * n, first_dim / 8 + 2 * d);
                multiply(scores + 8 * n, queries[d], b);
            }
            load_b(b, tile_of(step), STEP_KEYS, 16 * n, rotated_dim / 8);
            multiply(scores + 8 * n, rotated[0], b);
        }
        sum_over_slices<WARPS, SLICES>(scores, exchange);
        hide(scores, {{0, 0}, {positions[0] - step * STEP_KEYS, positions[1] - step * STEP_KEYS}});
        softmax.absorb(scores, args.scale);
        softmax.rescale(output);
        u32 weights[STEP_KEYS / 16][4];
        as_operands(weights, scores);
#pragma unroll
        for (int n = 0; n < STEP_KEYS / 16; ++n)
#pragma unroll
            for (int d = 0; d < SLICE_DIM / 16; ++d) {
                load_b_down(b, tile_of(step), STEP_KEYS, 16 * n, first_dim / 8 + 2 * d);
                multiply(output + 8 * d, weights[n], b);
            }
    }
    job.finish(output, softmax, own_row, first_dim);
}
