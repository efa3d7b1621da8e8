// The order of batch-invariant attention, which depends on nothing but a key's position.
//
// Positions are cut into segments: eight of 512, and then four to each doubling, so that no context has many.
// Each segment has an online softmax of its own, which takes tiles of TILE_KEYS keys, newest first. The segments'
// results are merged one by one, newest first too. So decoding can give segments to different blocks, and prefill gets
// the same bits in one pass. A tile or a segment that a query cannot see changes none of its bits.
#pragma once
#include "attention/softmax.cuh"
#include "common/local.cuh"

constexpr int FIRST_SEGMENT_BITS = 9;

// log₂ of the length of a position's segment.
INLINE int segment_bits(int position) { return max(FIRST_SEGMENT_BITS, 29 - __clz(position)); }

INLINE int segment_of(int position) {
    return 4 * (segment_bits(position) - FIRST_SEGMENT_BITS) + (position >> segment_bits(position));
}

INLINE int segment_start(int segment) {
    return segment < 4 ? segment << FIRST_SEGMENT_BITS : (4 + segment % 4) << (FIRST_SEGMENT_BITS + segment / 4 - 1);
}

INLINE bool starts_segment(int position) { return (position & ((1 << segment_bits(position)) - 1)) == 0; }

// A lane's part of the attention over some segments, in softmax.cuh's layout.
template <int N>
struct alignas(16) Attended {
    float output[N];
    float peak[2], mass[2];

    INLINE void set(const float (&result)[N], const OnlineSoftmax& softmax) {
#pragma unroll
        for (int i = 0; i < N; ++i) output[i] = result[i];
#pragma unroll
        for (int row = 0; row < 2; ++row) peak[row] = softmax.peak[row], mass[row] = softmax.mass[row];
    }

    INLINE void get(float (&result)[N], OnlineSoftmax& softmax) const {
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = output[i];
#pragma unroll
        for (int row = 0; row < 2; ++row) softmax.peak[row] = peak[row], softmax.mass[row] = mass[row];
    }

    // Merges these segments into the result of the next older one.
    INLINE void add_to(float (&older)[N], OnlineSoftmax& softmax, float scale) const {
        float weights[2], older_weights[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float top = fmaxf(peak[row], softmax.peak[row]), shift = top == -INF ? 0 : top * scale;
            weights[row] = exp2_fast(peak[row] * scale - shift);
            older_weights[row] = exp2_fast(softmax.peak[row] * scale - shift);
            softmax.mass[row] = fmaf(softmax.mass[row], older_weights[row], mass[row] * weights[row]);
            softmax.peak[row] = top;
        }
#pragma unroll
        for (int i = 0; i < N; ++i) older[i] = fmaf(older[i], older_weights[i / 2 % 2], output[i] * weights[i / 2 % 2]);
    }
};

// The segments that a warp has been through.
template <int N>
struct NewerSegments {
    Local<Attended<N>>& total;
    float scale;
    bool any = false;

    INLINE void add_to(float (&output)[N], OnlineSoftmax& softmax) const {
        if (any) total.get().add_to(output, softmax, scale);
    }

    // Takes a segment's result, and leaves a blank one for the next.
    INLINE void take(float (&output)[N], OnlineSoftmax& softmax) {
        add_to(output, softmax);
        total.get().set(output, softmax);
        any = true, softmax = {};
#pragma unroll
        for (int i = 0; i < N; ++i) output[i] = 0;
    }
};
