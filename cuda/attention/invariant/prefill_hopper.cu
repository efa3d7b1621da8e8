// Batch-invariant prefill attention on Hopper: prefill_pipeline.cuh, with a softmax for each segment.
#include "attention/invariant/segments.cuh"
#include "attention/prefill_pipeline.cuh"

// The pipeline weighs a tile while it still multiplies the values of the tile before. So at a segment's end the
// softmax starts again at once, and the output follows when it would have been rescaled.
struct SegmentedSoftmax : OnlineSoftmax {
    static constexpr int N = OUTPUT_DIM / 2;
    using Memory = Local<Attended<N>>;

    NewerSegments<N> newer;
    OnlineSoftmax ended;
    bool new_segment = false;

    INLINE SegmentedSoftmax(Memory& memory, float scale) : newer{memory, scale} {}

    INLINE void next_tile(int end) {
        new_segment = starts_segment(end);
        ended = *this;
        if (new_segment) static_cast<OnlineSoftmax&>(*this) = {};
    }

    INLINE void rescale(float (&output)[N]) {
        if (new_segment) newer.take(output, ended);
        else OnlineSoftmax::rescale(output);
    }

    INLINE void finish(float (&output)[N]) { newer.add_to(output, *this); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_prefill(const __grid_constant__ PrefillArgs args) {
    run_pipeline<SegmentedSoftmax>(args);
}
