// The angles of RoPE, once a step for all the layers that share them.
#include "common/layouts.cuh"
#include "common/threads.cuh"

struct RotaryArgs {
    const Token* tokens;
    const float* frequencies;
    const float* long_frequencies;  // or null
    float* out;
    float amplitude;
    float dynamic_factor;
    int original_length;
};

// out[token][i] = amplitude × (cos, sin)(position × frequency i), with a thread per frequency.
extern "C" __global__ void rotary(const __grid_constant__ RotaryArgs args) {
    start_next_kernel();
    const Token token = args.tokens[blockIdx.x];
    const bool is_long = token.rope_length > args.original_length;
    float frequency = (is_long && args.long_frequencies ? args.long_frequencies : args.frequencies)[threadIdx.x];
    if (is_long && args.dynamic_factor != 0) {
        const float stretch = args.dynamic_factor * token.rope_length / args.original_length - args.dynamic_factor + 1;
        frequency *= powf(stretch, -float(threadIdx.x) / (blockDim.x - 1));
    }
    float sin, cos;
    sincosf(token.position * frequency, &sin, &cos);
    wait_for_inputs();
    reinterpret_cast<float2*>(args.out)[i64(blockIdx.x) * blockDim.x + threadIdx.x] = {args.amplitude * cos,
                                                                                       args.amplitude * sin};
}
