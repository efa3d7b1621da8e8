// The small kernels of a model pass. In each, a block owns one token's row and a thread moves 16 bytes
// at a time.
#include "common/layouts.cuh"
#include "common/threads.cuh"

struct EmbedArgs {
    const Token* tokens;
    const int* history;
    const Half* table;
    Half* out;
    int history_stride;
    int width;
};

// out[i] = table[history[slot, position]]; zeros for padding.
extern "C" __global__ void embed(const __grid_constant__ EmbedArgs args) {
    take_turn();
    const Token token = args.tokens[blockIdx.x];
    const bool padding = token.slot == PADDING;
    const i64 id = padding ? 0 : args.history[i64(token.slot) * args.history_stride + token.position];
    for (int i = threadIdx.x * 8; i < args.width; i += blockDim.x * 8)
        store(args.out + i64(blockIdx.x) * args.width + i, padding ? Packed<8>{} : load<8>(args.table + id * args.width + i));
}

struct RotaryArgs {
    const Token* tokens;
    const float* frequencies;
    float* out;
    float amplitude;
    float dynamic_factor;
    int dynamic_length;
};

// out[token][i] = amplitude × (cos, sin)(position × frequency i), with a thread per frequency.
extern "C" __global__ void rotary(const __grid_constant__ RotaryArgs args) {
    start_next_kernel();
    const Token token = args.tokens[blockIdx.x];
    float frequency = args.frequencies[threadIdx.x];
    if (args.dynamic_factor != 0 && token.rope_length > args.dynamic_length) {
        const float stretch = args.dynamic_factor * token.rope_length / args.dynamic_length - args.dynamic_factor + 1;
        frequency *= powf(stretch, -float(threadIdx.x) / (blockDim.x - 1));
    }
    float sin, cos;
    sincosf(token.position * frequency, &sin, &cos);
    wait_for_inputs();
    reinterpret_cast<float2*>(args.out)[i64(blockIdx.x) * blockDim.x + threadIdx.x] = {args.amplitude * cos, args.amplitude * sin};
}

struct NormalizeArgs {
    const Half* x;
    const Half* gamma;
    const Sample* samples;  // the rows to take, or null for all
    Half* out;
    int width;
    float eps;
};

// out = γ ⊙ x / rms(x). The row's second reading comes from L1.
extern "C" __global__ void normalize(const __grid_constant__ NormalizeArgs args) {
    start_next_kernel();
    wait_for_inputs();
    const Half* row = args.x + i64(args.samples ? args.samples[blockIdx.x].token : blockIdx.x) * args.width;
    float squares = 0;
#pragma unroll 4
    for (int i = threadIdx.x * 8; i < args.width; i += blockDim.x * 8) {
        const Packed<8> x = load<8>(row + i);
        for (int j = 0; j < 8; ++j) squares += x[j] * x[j];
    }
    const float scale = rsqrtf(sum_over_block(squares) / args.width + args.eps);
    for (int i = threadIdx.x * 8; i < args.width; i += blockDim.x * 8) {
        const Packed<8> x = load<8>(row + i), gamma = load<8>(args.gamma + i);
        float y[8];
        for (int j = 0; j < 8; ++j) y[j] = x[j] * scale * gamma[j];
        store(args.out + i64(blockIdx.x) * args.width + i, pack(y));
    }
}

struct GateArgs {
    const Half* gate_up;  // [tokens][2 × width]
    Half* out;
    int width;
};

// out = silu(gate) ⊙ up. Here the grid's second dimension cuts the row.
extern "C" __global__ void gate(const __grid_constant__ GateArgs args) {
    take_turn();
    const int i = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (i >= args.width) return;
    const Half* row = args.gate_up + i64(blockIdx.x) * 2 * args.width;
    const Packed<8> gate = load<8>(row + i), up = load<8>(row + args.width + i);
    float y[8];
    for (int j = 0; j < 8; ++j) y[j] = silu(gate[j]) * up[j];
    store(args.out + i64(blockIdx.x) * args.width + i, pack(y));
}
