// The small kernels of a model pass. In each, a block takes one token's row and a thread moves 16 bytes
// at a time.
#include "common/activations.cuh"
#include "common/layouts.cuh"
#include "common/rows.cuh"

struct EmbedArgs {
    const Token* tokens;
    const int* history;
    const Half* table;
    Half* out;
    int history_stride;
    int first_id;
    int table_rows;
    int width;
};

// out[i] = table[history[slot, position] - first_id]; zeros for padding, and outside the table.
extern "C" __global__ void embed(const __grid_constant__ EmbedArgs args) {
    take_turn();
    const Token token = args.tokens[blockIdx.x];
    const i64 row = token.slot == PADDING
                        ? -1
                        : args.history[i64(token.slot) * args.history_stride + token.position] - args.first_id;
    const bool present = 0 <= row && row < args.table_rows;
    for_each_chunk<2>(args.width, [&](int column) {
        store(args.out + i64(blockIdx.x) * args.width + column,
              present ? load<8>(args.table + row * args.width + column) : Packed<8>{});
    });
}

struct GatherArgs {
    const Half* x;
    const Sample* samples;
    Half* out;
    int width;
};

// out[i] = x[samples[i].token]
extern "C" __global__ void gather(const __grid_constant__ GatherArgs args) {
    take_turn();
    const Half* row = args.x + i64(args.samples[blockIdx.x].token) * args.width;
    Half* out = args.out + i64(blockIdx.x) * args.width;
    for_each_chunk<2>(args.width, [&](int column) { store(out + column, load<8>(row + column)); });
}

// Where a kernel's rows go. The first `coded_rows` become FP8 inputs for cuBLASLt: stored like FP8
// weights (gemm/formats.cuh), with a scale for each 128 numbers. That needs Hopper and whole units.
struct Sink {
    Half* out;
    void* codes;
    float* code_scales;  // [unit][coded_rows]
    int coded_rows;
    int width;

    INLINE void write(int row, int column, const float (&y)[8]) const {
        if (row >= coded_rows) return store(out + i64(row) * width + column, pack(y));
#if HOPPER
        const u32 unit_lanes = 0xffffu << (lane_index() & 16);
        float largest = 1e-30f;
#pragma unroll
        for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(y[i]));
#pragma unroll
        for (int distance = 8; distance; distance /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(unit_lanes, largest, distance));
        const float inverse = __fdividef(448, largest);
        const u32 low = pack_e4m3(y[0] * inverse, y[1] * inverse, y[2] * inverse, y[3] * inverse);
        const u32 high = pack_e4m3(y[4] * inverse, y[5] * inverse, y[6] * inverse, y[7] * inverse);

        // Two lanes interleave their eights: the even one writes their first halves.
        const bool odd = lane_index() % 2;
        const u32 received = __shfl_xor_sync(unit_lanes, odd ? low : high, 1);
        const u32 first = odd ? received : low, second = odd ? high : received;
        static_cast<uint2*>(codes)[(i64(row) * width + column) / 8] = {__byte_perm(first, second, 0x5140),
                                                                       __byte_perm(first, second, 0x7362)};
        if (column % 128 == 0) code_scales[i64(column / 128) * coded_rows + row] = largest * (1.0f / 448);
#endif
    }
};

struct NormalizeArgs {
    const Half* x;
    const Sample* samples;  // the rows to take, or null for all
    RowNorm norm;
    Sink sink;
};

// out = γ ⊙ x / rms(x). With so few registers, an SM holds enough rows to keep its memory busy.
extern "C" __global__ void __maxnreg__(32) normalize(const __grid_constant__ NormalizeArgs args) {
    const int width = args.sink.width;
    start_next_kernel();
    const HeldNorm norm(args.norm, width);
    wait_for_inputs();
    const Half* row = args.x + i64(args.samples ? args.samples[blockIdx.x].token : blockIdx.x) * width;
    norm.apply({row, width}, [&](int column, const float (&y)[8]) { args.sink.write(blockIdx.x, column, y); });
}

struct NarrowProductArgs {
    const Half* x;
    const Half* weights;  // [outputs][width]
    const Half* bias;     // or null
    float* out;           // [tokens][out_stride]
    RowNorm norm;
    int width;
    int outputs;
    int out_stride;
};

constexpr int NARROW_OUTPUTS = 4;  // to a block

// out = norm(x) Wᵀ + bias, for a router and a few tokens. Grid: (tokens, groups of outputs).
extern "C" __global__ void __launch_bounds__(1024) narrow_product(const __grid_constant__ NarrowProductArgs args) {
    __shared__ float shares[32][NARROW_OUTPUTS + 1];
    const int width = args.width, first = blockIdx.y * NARROW_OUTPUTS;
    const auto weights_of = [&](int i) {
        return HeldRow(first + i < args.outputs ? args.weights + i64(first + i) * width : nullptr, width);
    };
    start_next_kernel();
    const HeldRow gamma(args.norm.gamma, width);
    const HeldRow rows[NARROW_OUTPUTS] = {weights_of(0), weights_of(1), weights_of(2), weights_of(3)};
    const bool writes = threadIdx.x < min(NARROW_OUTPUTS, args.outputs - first);
    const float bias = args.bias && writes ? widen(args.bias[first + threadIdx.x].bits) : 0;
    wait_for_inputs();

    float sums[NARROW_OUTPUTS + 1] = {};  // the products, and then the squares
    for_each_chunk(width, [&](int column) {
        const Packed<8> x = load<8>(args.x + i64(blockIdx.x) * width + column), weight = gamma[column];
        sums[NARROW_OUTPUTS] += sum_of_squares(x);
#pragma unroll
        for (int output = 0; output < NARROW_OUTPUTS; ++output) {
            const Packed<8> w = rows[output][column];
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[output] += x[i] * (weight[i] + args.norm.offset) * w[i];
        }
    });
#pragma unroll
    for (int i = 0; i <= NARROW_OUTPUTS; ++i)
        if (const float sum = sum_over_lanes(sums[i]); lane_index() == 0) shares[threadIdx.x / 32][i] = sum;
    __syncthreads();
    if (!writes) return;
    float product = 0, squares = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
        product += shares[warp][threadIdx.x], squares += shares[warp][NARROW_OUTPUTS];
    args.out[blockIdx.x * args.out_stride + first + threadIdx.x] =
        product * rsqrtf(squares / width + args.norm.eps) + bias;
}

struct AddResidualArgs {
    Half* branch;
    const Half* addend;  // or null
    Half* stream;
    Half* normed;              // or null; it may be `branch`
    const Half* stream_scale;  // one number, or null
    const Half* branch_gamma;  // four RowNorms
    float branch_offset;
    float branch_eps;
    const Half* addend_gamma;
    float addend_offset;
    float addend_eps;
    const Half* post_gamma;
    float post_offset;
    float post_eps;
    const Half* next_gamma;
    float next_offset;
    float next_eps;
    float scale;
    int has_post_norm;
    int width;
};

// With an addend, branch = branch_norm(branch) + addend_norm(addend). Then
// stream = stream_scale × (stream + scale × post_norm(branch)), and normed = next_norm(stream).
// Each thread reads back only what it wrote.
extern "C" __global__ void __launch_bounds__(1024) add_residual(const __grid_constant__ AddResidualArgs args) {
    const int width = args.width;
    const i64 start = i64(blockIdx.x) * width;
    start_next_kernel();
    const HeldNorm branch_norm({args.branch_gamma, args.branch_offset, args.branch_eps}, width);
    const HeldNorm addend_norm({args.addend_gamma, args.addend_offset, args.addend_eps}, width);
    const HeldNorm post_norm({args.post_gamma, args.post_offset, args.post_eps}, width);
    const HeldNorm next_norm({args.next_gamma, args.next_offset, args.next_eps}, width);
    const float stream_scale = args.stream_scale ? widen(args.stream_scale->bits) : 1;
    wait_for_inputs();
    HeldRow branch(args.branch + start, width), stream(args.stream + start, width);

    if (args.addend) {
        const HeldRow addend(args.addend + start, width);
        branch_norm.apply(branch, [&](int column, const float (&y)[8]) { branch.write(column, pack(y)); });
        addend_norm.apply(addend, [&](int column, const float (&y)[8]) {
            const Packed<8> other = branch[column];
            float sum[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) sum[i] = other[i] + y[i];
            branch.write(column, pack(sum));
        });
    }
    const auto add = [&](int column, const auto& y) {
        const Packed<8> x = stream[column];
        float sum[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] = (x[i] + args.scale * y[i]) * stream_scale;
        stream.write(column, pack(sum));
    };
    if (args.has_post_norm) post_norm.apply(branch, add);
    else for_each_chunk(width, [&](int column) { add(column, branch[column]); });
    if (args.normed)
        next_norm.apply(stream, [&](int column, const float (&y)[8]) { store(args.normed + start + column, pack(y)); });
}

struct ScaleArgs {
    Half* halves;  // the array is one of these two, and the other is null
    float* floats;
    i64 count;  // a multiple of 8
    float factor;
    float cap;
};

// x = factor × x, and then cap × tanh(x / cap) unless cap is 0. The grid runs over the whole array, not its rows.
extern "C" __global__ void scale(const __grid_constant__ ScaleArgs args) {
    const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 8;
    const auto scaled = [&](float x) {
        return args.cap ? args.cap * tanhf(x * args.factor / args.cap) : x * args.factor;
    };
    take_turn();
    if (first >= args.count) return;
    if (args.floats) {
        float4* fours = reinterpret_cast<float4*>(args.floats + first);
        const float4 x[2] = {fours[0], fours[1]};
        for (int i = 0; i < 2; ++i) fours[i] = {scaled(x[i].x), scaled(x[i].y), scaled(x[i].z), scaled(x[i].w)};
        return;
    }
    const Packed<8> x = load<8>(args.halves + first);
    float y[8];
    for (int i = 0; i < 8; ++i) y[i] = scaled(x[i]);
    store(args.halves + first, pack(y));
}

struct GateArgs {
    const Half* gates;
    const Half* ups;
    Sink sink;
    int gate_stride;
    int up_stride;
    int first_up;  // the column of `ups` that goes with the first gate
    int activation;
};

// out = activation(gate, up)
extern "C" __global__ void gate(const __grid_constant__ GateArgs args) {
    const int width = args.sink.width;
    const Half* gates = args.gates + i64(blockIdx.x) * args.gate_stride;
    const Half* ups = args.ups + i64(blockIdx.x) * args.up_stride + args.first_up;
    take_turn();
    for_each_chunk<2>(width, [&](int column) {
        const Packed<8> gate = load<8>(gates + column), up = load<8>(ups + column);
        float y[8];
        if (args.activation == SILU)
            for (int i = 0; i < 8; ++i) y[i] = gated(SILU, gate[i], up[i]);
        else
            for (int i = 0; i < 8; ++i) y[i] = gated(args.activation, gate[i], up[i]);
        args.sink.write(blockIdx.x, column, y);
    });
}

struct ArrangeArgs {
    const Half* x;
    const int* order;  // or null
    Sink sink;
};

// out[c] = x[order[c]]: the input of reordered weights, or just a way into the sink.
extern "C" __global__ void arrange(const __grid_constant__ ArrangeArgs args) {
    const Half* row = args.x + i64(blockIdx.x) * args.sink.width;
    take_turn();
    for_each_chunk<2>(args.sink.width, [&](int column) {
        const Packed<8> in_order = load<8>(row + column);
        float y[8];
        for (int i = 0; i < 8; ++i) y[i] = args.order ? widen(row[args.order[column + i]].bits) : in_order[i];
        args.sink.write(blockIdx.x, column, y);
    });
}
