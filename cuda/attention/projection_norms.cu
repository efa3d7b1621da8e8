// RMS norms over all of a token's queries, and over all its keys. They take two kernels, because
// ranks add up their sums in between.
//
// Grid: (tokens, 2), for the queries and the keys. A thread moves 16 bytes at a time.
#include "attention/places.cuh"
#include "common/threads.cuh"

struct Projections {
    Half* qkv;
    float* squares;  // [tokens][queries, keys]
    Places places;
    int kv_heads;
    int group;

    // Calls visit(address, index) for this thread's chunks. `index` counts along the queries or the keys alone.
    template <class Visit>
    INLINE void for_each_chunk(Visit visit) const {
        const Kind kind = Kind(blockIdx.y);
        const int members = kind == QUERY ? group : 1;
        for (int index = threadIdx.x * 8; index < kv_heads * members * HEAD_DIM; index += blockDim.x * 8) {
            const int head = index / HEAD_DIM, column = places.column(kind, head / members, head % members);
            visit(qkv + places.row(blockIdx.x) + column + index % HEAD_DIM, index);
        }
    }

    INLINE float& own_squares() const { return squares[2 * blockIdx.x + blockIdx.y]; }
};

extern "C" __global__ void sum_squares(const __grid_constant__ Projections args) {
    take_turn();
    float sum = 0;
    args.for_each_chunk([&](const Half* address, int) {
        const Packed<8> x = load<8>(address);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x[i] * x[i];
    });
    sum = sum_over_block(sum);
    if (threadIdx.x == 0) args.own_squares() = sum;
}

struct NormalizeArgs {
    Projections projections;
    const Half* q_gamma;
    const Half* k_gamma;
    int q_width;
    int k_width;
    float eps;
};

extern "C" __global__ void normalize_projections(const __grid_constant__ NormalizeArgs args) {
    take_turn();
    const bool keys = blockIdx.y == KEY;
    const float scale = rsqrtf(args.projections.own_squares() / (keys ? args.k_width : args.q_width) + args.eps);
    args.projections.for_each_chunk([&](Half* address, int index) {
        const Packed<8> x = load<8>(address), gamma = load<8>((keys ? args.k_gamma : args.q_gamma) + index);
        float y[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) y[i] = x[i] * scale * gamma[i];
        store(address, pack(y));
    });
}
