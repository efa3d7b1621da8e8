// Prefill attention on Hopper: prefill_pipeline.cuh, with one softmax over all of a query's keys.
#include "attention/prefill_pipeline.cuh"

struct WholeSoftmax : OnlineSoftmax {
    struct Memory {};

    INLINE WholeSoftmax(Memory&, float) {}
    INLINE void next_tile(int) {}
    INLINE void finish(float*) {}
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_prefill(const __grid_constant__ PrefillArgs args) {
    run_pipeline<WholeSoftmax>(args);
}
