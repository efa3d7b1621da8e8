// Latent attention on Hopper, for prefill and decode. job.cuh has the grid.
//
// Block: two warpgroups share 64 rows, and each owns half of the output's dimensions. In a step, the
// first computes the scores and their softmax while the second starts copying the next cells. The
// weights pass from each thread of the first to its twin in the second, and both multiply the latents.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "latent/job.cuh"

constexpr int OUTPUT_DIM = LATENT_DIM / 2;  // of a warpgroup
constexpr int SLAB_BYTES = STEP_KEYS * SLAB_ROW_BYTES;
static_assert(JOB_ROWS == 64 && STEP_KEYS == 64, "queries and cells have tiles of one size");

// It follows the tile of queries and the two of cells.
struct Exchange {
    uint4 weights[STEP_KEYS / 16][128];
    float2 factors[128];  // each step's decay, and in the end the mass
};

extern "C" __global__ void __launch_bounds__(256, 1) attend_latents(const __grid_constant__ AttendArgs args) {
    const LatentJob job(args);
    take_turn();
    if (job.rows <= 0) return;

    const bool scorer = warp_index() < 4;
    const int twin = threadIdx.x % 128, own_row = warp_index() % 4 * 16, first_dim = scorer ? 0 : OUTPUT_DIM;
    const u32 queries = shared_address(tile_memory());
    const auto tile_of = [&](int step) { return queries + (1 + step % 2) * TILE_BYTES; };
    Exchange& exchange = *reinterpret_cast<Exchange*>(tile_memory() + 3 * TILE_BYTES);

    if (job.begin < job.end) {
        for (int i = threadIdx.x; i < JOB_ROWS * CELL_CHUNKS; i += 256) {
            const int row = i / CELL_CHUNKS, chunk = i % CELL_CHUNKS;
            copy_chunk(queries + tile_offset(row, chunk, JOB_ROWS), job.row(row) + chunk * 8, (row < job.rows) * 16);
        }
        job.fetch<256>(job.begin, tile_of(job.begin));
    }
    const int positions[2] = {job.position(own_row + lane_index() / 4), job.position(own_row + lane_index() / 4 + 8)};
    float output[OUTPUT_DIM / 2] = {};
    OnlineSoftmax softmax;

    for (int step = job.begin; step < job.end; ++step) {
        await_copies<0>();
        publish_tiles();
        __syncthreads();  // this tile is in, and the one before is free
        u32 weights[STEP_KEYS / 16][4];
        if (scorer) {
            float scores[STEP_KEYS / 2];
            const Operand q = Operand::at(queries), k = Operand::at(tile_of(step));
            begin_products();
#pragma unroll
            for (int d = 0; d < CELL_DIM / 16; ++d) {
                const int offset = d / 4 * SLAB_BYTES + d % 4 * 32;
                wgmma(scores, q + offset, k + offset, d > 0);
            }
            commit_products();
            await_products<0>();
            pin(scores);
            if ((step + 1) * STEP_KEYS > job.item.position)
                hide(scores, {{0, 0}, {positions[0] - step * STEP_KEYS, positions[1] - step * STEP_KEYS}});
            softmax.absorb(scores, args.scale);
            as_operands(weights, scores);
#pragma unroll
            for (int n = 0; n < STEP_KEYS / 16; ++n)
                exchange.weights[n][twin] = {weights[n][0], weights[n][1], weights[n][2], weights[n][3]};
            exchange.factors[twin] = {softmax.decay[0], softmax.decay[1]};
        } else if (step + 1 < job.end) {
            job.fetch<128>(step + 1, tile_of(step + 1));
        }
        __syncthreads();

#pragma unroll
        for (int n = 0; n < STEP_KEYS / 16; ++n) {
            const uint4 words = exchange.weights[n][twin];
            weights[n][0] = words.x, weights[n][1] = words.y, weights[n][2] = words.z, weights[n][3] = words.w;
        }
        softmax.decay[0] = exchange.factors[twin].x, softmax.decay[1] = exchange.factors[twin].y;
        softmax.rescale(output);
        pin(output), pin(weights);
        const Operand v = Operand::at(tile_of(step) + first_dim / SLAB_WIDTH * SLAB_BYTES, SLAB_BYTES);
        begin_products();
#pragma unroll
        for (int n = 0; n < STEP_KEYS / 16; ++n) wgmma_down(output, weights[n], v + n * 16 * SLAB_ROW_BYTES);
        commit_products();
        await_products<0>();
        pin(output);
    }

    // The second warpgroup needs the masses too. Only the first writes peaks.
    __syncthreads();
    if (scorer) exchange.factors[twin] = {softmax.mass[0], softmax.mass[1]};
    __syncthreads();
    softmax.mass[0] = exchange.factors[twin].x, softmax.mass[1] = exchange.factors[twin].y;
    job.finish(output, softmax, own_row, first_dim);
}
