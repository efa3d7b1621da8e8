// From one sequence's last hidden states to its embedding or its scores, in float.
#include "common/threads.cuh"

struct PoolArgs {
    const Half* states;  // [count][stride]
    float* out;          // [width]
    int count;
    int stride;
    int width;
    int add;
    int normalize;
    float scale;
};

// One block, whose threads stride over the columns.
extern "C" __global__ void pool(const __grid_constant__ PoolArgs args) {
    take_turn();
    float squares = 0;
    for (int column = threadIdx.x; column < args.width; column += blockDim.x) {
        float sum = 0;
#pragma unroll 16
        for (int row = 0; row < args.count; ++row) sum += widen(args.states[i64(row) * args.stride + column].bits);
        args.out[column] = sum = args.scale * sum + (args.add ? args.out[column] : 0);
        squares += sum * sum;
    }
    if (!args.normalize) return;
    const float length = fmaxf(sqrtf(sum_over_block(squares)), 1e-12f);
    for (int column = threadIdx.x; column < args.width; column += blockDim.x) args.out[column] /= length;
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
