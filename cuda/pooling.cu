// From sequences' residual streams to their embeddings or their scores, in float.
#include "common/rows.cuh"

constexpr int POOL_THREADS = 1024;
constexpr int CHUNK = 256;  // the tokens whose norms a block holds at once

// Each array has an entry for each block. tmcy/backend/pooling.py describes them.
struct PoolArgs {
    const Half* stream;  // [tokens][hidden]
    int* overflowed;
    RowNorm norm;
    int hidden;
    u64 outs[32];
    int widths[32];
    int firsts[32];
    int counts[32];
    int befores[32];
    int totals[32];
    int normalizes[32];
    int slots[32];
};

// A block owns a run. Its warps find the norms of a chunk of tokens, and then its threads stride over the columns.
// They add in the tokens' order, so the sum does not depend on how a sequence is cut into runs.
extern "C" __global__ void __launch_bounds__(POOL_THREADS) pool(const __grid_constant__ PoolArgs args) {
    __shared__ float factors[CHUNK];
    const int run = blockIdx.x, width = args.widths[run], count = args.counts[run], hidden = args.hidden;
    float* out = reinterpret_cast<float*>(args.outs[run]);
    take_turn();

    for (int base = 0; base < count; base += CHUNK) {
        const Half* rows = args.stream + i64(args.firsts[run] + base) * hidden;
        const int tokens = min(CHUNK, count - base);
        for (int token = warp_index(); token < tokens; token += POOL_THREADS / 32) {
            float squares = 0;
            for (int column = lane_index() * 8; column < hidden; column += 32 * 8)
                squares += sum_of_squares(load<8>(rows + token * hidden + column));
            squares = sum_over_lanes(squares);
            if (lane_index() == 0) factors[token] = squares < INF ? rsqrtf(squares / hidden + args.norm.eps) : INF;
        }
        __syncthreads();
        for (int column = threadIdx.x; column < width; column += POOL_THREADS) {
            float sum = args.befores[run] + base ? out[column] : 0;
#pragma unroll 16
            for (int token = 0; token < tokens; ++token)
                sum = fmaf(factors[token], widen(rows[token * hidden + column].bits), sum);
            out[column] = sum;
        }
        __syncthreads();
    }
    if (args.befores[run] + count < args.totals[run]) return;

    float squares = 0;
    for (int column = threadIdx.x; column < width; column += POOL_THREADS) {
        const float gamma = (args.norm.gamma ? widen(args.norm.gamma[column].bits) : 0) + args.norm.offset;
        const float mean = out[column] = gamma * out[column] / args.totals[run];
        squares += mean * mean;
    }
    squares = sum_over_block(squares);
    if (threadIdx.x == 0 && !(squares < INF)) args.overflowed[args.slots[run]] = 1;
    if (args.normalizes[run])
        for (int column = threadIdx.x; column < width; column += POOL_THREADS)
            out[column] /= fmaxf(sqrtf(squares), 1e-12f);
}

struct ScoreArgs {
    const float* x;
    const Half* weight;  // [outputs][depth]
    const Half* bias;    // or null
    float* out;
    int depth;
    int relu;
};

// A block owns an output, and its threads stride over the inputs.
extern "C" __global__ void score(const __grid_constant__ ScoreArgs args) {
    const Half* row = args.weight + i64(blockIdx.x) * args.depth;
    take_turn();
    float sum = 0;
    for (int i = threadIdx.x; i < args.depth; i += blockDim.x) sum += args.x[i] * widen(row[i].bits);
    sum = sum_over_block(sum) + (args.bias ? widen(args.bias[blockIdx.x].bits) : 0);
    if (threadIdx.x == 0) args.out[blockIdx.x] = args.relu && sum < 0 ? 0 : sum;
}
