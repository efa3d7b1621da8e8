// How a block's output joins the residual stream, where a product's epilogue cannot do it.
#pragma once
#include "common/rows.cuh"

// With an addend, branch = branch_norm(branch) + addend_norm(addend). Then
// stream = stream_scale × (stream + scale × post_norm(branch)), and next_input = next_norm(stream).
struct Residual {
    const Half* addend;  // or null
    Half* stream;
    Half* next_input;          // or null; it may be the branch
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
};

// A `Residual` with its constants at hand, for the block's row. It may be made before the inputs are ready.
struct HeldResidual {
    const Residual& r;
    HeldNorm branch_norm, addend_norm, post_norm, next_norm;
    float stream_scale;
    int width;

    INLINE HeldResidual(const Residual& r, int width)
        : r(r),
          branch_norm({r.branch_gamma, r.branch_offset, r.branch_eps}, width),
          addend_norm({r.addend_gamma, r.addend_offset, r.addend_eps}, width),
          post_norm({r.post_gamma, r.post_offset, r.post_eps}, width),
          next_norm({r.next_gamma, r.next_offset, r.next_eps}, width),
          stream_scale(r.stream_scale ? widen(r.stream_scale->bits) : 1),
          width(width) {}

    // `make_branch` returns a HeldRow, which is overwritten. Each thread reads back only what it wrote.
    template <class MakeBranch>
    INLINE void add(MakeBranch make_branch) const {
        const i64 start = i64(blockIdx.x) * width;
        HeldRow stream(r.stream + start, width);
        const HeldRow addend(r.addend ? r.addend + start : nullptr, width);
        HeldRow branch = make_branch();
        if (r.addend) {
            branch_norm.apply(branch, [&](int column, const float (&y)[8]) { branch.write(column, pack(y)); });
            addend_norm.apply(addend, [&](int column, const float (&y)[8]) {
                const Packed<8> other = branch[column];
                float sum[8];
#pragma unroll
                for (int i = 0; i < 8; ++i) sum[i] = other[i] + y[i];
                branch.write(column, pack(sum));
            });
        }
        const auto add_to_stream = [&](int column, const auto& y) {
            const Packed<8> x = stream[column];
            float sum[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) sum[i] = (x[i] + r.scale * y[i]) * stream_scale;
            stream.write(column, pack(sum));
        };
        if (r.has_post_norm) post_norm.apply(branch, add_to_stream);
        else for_each_chunk(width, [&](int column) { add_to_stream(column, branch[column]); });
        if (!r.next_input) return;
        next_norm.apply(stream, [&](int column, const float (&y)[8]) { store(r.next_input + start + column, pack(y)); });
    }
};
