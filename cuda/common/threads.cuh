// How threads, blocks and kernels cooperate.
//
// HOPPER (0 or 1) says whether sm_90a instructions may be used, and DEPENDENT_LAUNCH whether kernels overlap.
#pragma once
#include "common/numeric.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

INLINE int lane_index() { return threadIdx.x % 32; }

// Broadcasting it tells the compiler that the whole warp has one value.
INLINE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// The sum over each aligned group of LANES lanes, in all of them. The whole warp takes part.
template <int LANES = 32, class T>
INLINE T sum_over_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = 32, class T>
INLINE T max_over_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Word i of a quad's lane t changes places with word t of its lane i. The whole warp takes part.
INLINE void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i & bit) continue;
            const bool upper = lane_index() & bit;
            const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
            words[i] = upper ? received : words[i];
            words[i + bit] = upper ? words[i + bit] : received;
        }
}

// Combines one value per warp, in a fixed order, and gives every thread the result.
template <class T, class Combine>
INLINE T combine_warps(T value, Combine combine) {
    __shared__ T values[32];
    if (lane_index() == 0) values[threadIdx.x / 32] = value;
    __syncthreads();
    T result = values[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) result = combine(result, values[warp]);
    __syncthreads();
    return result;
}

template <class T>
INLINE T sum_over_block(T value) {
    return combine_warps(sum_over_lanes(value), [](T a, T b) { return a + b; });
}

template <class T>
INLINE T max_over_block(T value) {
    return combine_warps(max_over_lanes(value), [](T a, T b) { return max(a, b); });
}

// Counts one of `expected` arrivals and returns how many came before; the last resets the counter.
// What a block wrote before it arrived is visible to those that arrive after it.
INLINE int count_arrival(int* counter, int expected) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
    return before;
}

// Programmatic dependent launch. A kernel may start while those before it still run. Until it has
// called wait_for_inputs it writes nothing that they may touch, and reads only what is known to be finished,
// as weights and the step's plan are. At least one block of every kernel must wait, or the kernel after it would not be
// ordered behind the kernel before it.
INLINE void wait_for_inputs() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or exited.
INLINE void start_next_kernel() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For kernels with nothing to fetch ahead.
INLINE void take_turn() {
    wait_for_inputs();
    start_next_kernel();
}

#if HOPPER
// Named barrier `id` opens when `threads` have arrived, whether they wait there or pass on.
INLINE void wait_at(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void pass(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A barrier over the cluster that publishes shared-memory writes. The barrier's own fence would wait
// for global memory too.
INLINE void sync_cluster() {
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
}

// A barrier that publishes nothing: it keeps a block's shared memory alive while others read it.
INLINE void leave_cluster_together() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Reads from the shared memory of the cluster's block `rank`.
INLINE float4 load_from_block(u32 address, int rank) {
    float4 v;
    asm volatile(
        "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
        "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
        : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
        : "r"(address), "r"(rank));
    return v;
}

// Moves registers between a block's warpgroups.
template <int REGISTERS>
INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
#endif
