// Writes the new tokens' cells to the cache, and their rotated queries to the ends of their rows.
//
// Grid: (tokens of an item, work items).
// Block: the first warp norms the latent. A warp rotates one head or the key at a time, a pair to a lane.
#include "latent/work.cuh"

struct PrepareArgs {
    LatentWork work;
    const Half* queries;  // [tokens][heads][key_dim + ROTARY_DIM]
    const Half* latents;  // [tokens][CELL_DIM]
    const Half* gamma;
    const float* rotary;  // [tokens][ROTARY_DIM / 2][cos, sin]
    float eps;
    int key_dim;
    int adjacent_pairs;
};

constexpr int WARPS = 8;

extern "C" __global__ void __launch_bounds__(WARPS * 32) prepare_latents(const __grid_constant__ PrepareArgs args) {
    const LatentWork& work = args.work;
    const DecodeWork item = work.item(blockIdx.y);
    take_turn();
    if (blockIdx.x >= item.count || item.split) return;

    const int token = item.token + blockIdx.x, position = item.position + blockIdx.x, lane = lane_index();
    const Half* latent = args.latents + i64(token) * CELL_DIM;
    u8* block = work.block(item, position);
    const auto cell_chunk = [&](int chunk) {
        return reinterpret_cast<Half*>(block + tile_offset(position % BLOCK_TOKENS, chunk, BLOCK_TOKENS));
    };

    // Whichever way the pairs lay, they come out adjacent, in queries and keys alike.
    const float2 turn = reinterpret_cast<const float2*>(args.rotary)[i64(token) * (ROTARY_DIM / 2) + lane];
    const auto rotate = [&](const Half* source, Half* target) {
        const float x = widen(source[args.adjacent_pairs ? 2 * lane : lane].bits);
        const float y = widen(source[args.adjacent_pairs ? 2 * lane + 1 : lane + ROTARY_DIM / 2].bits);
        *reinterpret_cast<u32*>(target) = pack(x * turn.x - y * turn.y, y * turn.x + x * turn.y);
    };

    if (warp_index() > 0) {
        for (int head = warp_index() - 1; head < work.heads; head += WARPS - 1)
            rotate(args.queries + (i64(token) * work.heads + head) * (args.key_dim + ROTARY_DIM) + args.key_dim,
                   work.row(item, blockIdx.x * work.heads + head) + LATENT_DIM + 2 * lane);
        return;
    }
    const Packed<8> x[2] = {load<8>(latent + lane * 8), load<8>(latent + (lane + 32) * 8)};
    const Packed<8> gamma[2] = {load<8>(args.gamma + lane * 8), load<8>(args.gamma + (lane + 32) * 8)};
    rotate(latent + LATENT_DIM, cell_chunk(LATENT_DIM / 8 + lane / 4) + lane % 4 * 2);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
    const float scale = rsqrtf(sum_over_lanes(squares) / LATENT_DIM + args.eps);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float y[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) y[i] = x[half][i] * scale * gamma[half][i];
        store(cell_chunk(lane + 32 * half), pack(y));
    }
}
