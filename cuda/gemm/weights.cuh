// A stage's tile of W in shared memory, in each format, and how a warp makes A fragments of it.
//
// WEIGHT_BITS is 16, 8 (FP8) or 4. A tile is BLOCK_N rows by SLABS slabs of 64 inputs. Plain weights are
// copy.cuh's swizzled tile; so are FP8 weights, with a unit to a 128-byte row; 4-bit ones are as in memory.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/formats.cuh"

constexpr int STRIPS = BLOCK_N / STRIP;
constexpr int UNITS = SLABS / 2;
static_assert(WEIGHT_BITS == 16 || SLABS % 2 == 0, "quantised tiles are whole units");

constexpr int WEIGHT_BYTES = WEIGHT_BITS == 4 ? UNITS * STRIPS * sizeof(Record) : SLABS * BLOCK_N * 8 * WEIGHT_BITS;
constexpr int INPUT_BYTES = SLABS * BLOCK_M * SLAB_ROW_BYTES;
constexpr int INPUTS_AT = ceil_div(WEIGHT_BYTES, 1024) * 1024;
constexpr int STAGE_BYTES = INPUTS_AT + INPUT_BYTES;

// Which rows of the weights a tile holds. Experts are stacked, and each has `halves` parts of
// `outputs` rows: with GATE, a tile is some gates and then their ups.
struct RowTile {
    int halves, first_part, first_output, outputs;

    INLINE RowTile(const Epilogue& e, int tile, int expert)
        : halves(e.mode == GATE ? 2 : 1),
          first_part(expert * halves),
          first_output(tile * (BLOCK_N / halves)),
          outputs(e.outputs) {}

    // The row of the whole matrix, or -1 past the end.
    INLINE int source(int row) const {
        const bool up = halves == 2 && row >= BLOCK_N / 2;
        const int output = first_output + row - up * (BLOCK_N / 2);
        return output < outputs ? (first_part + up) * outputs + output : -1;
    }
};

// For products with many tokens. Tiles start in the order of their `cell` in the grid of tiles, rows first. This gives
// those that run together a patch of it, and not a line, so that they share W through L2.
INLINE uint2 in_patches(uint2 cell, uint2 grid, bool experts) {
    constexpr u32 BAND = 2048 / BLOCK_M;  // tiles of tokens
    if (BLOCK_M < 64 || experts || grid.y == 1) return cell;
    const u32 first = cell.y / BAND * BAND, height = min(BAND, grid.y - first);
    const u32 index = (cell.y - first) * grid.x + cell.x;
    return {index / height, first + index % height};
}

// Fragments for the four steps of 16 inputs in a slab. FP8 fragments still lack their scales.
INLINE void load_fragments(u32 (&a)[4][4], const u8* tile, int strip, int slab) {
    const int row = strip * STRIP + lane_index() % 16, second = lane_index() / 16;
    if constexpr (WEIGHT_BITS == 4) {
        expand_record(a, reinterpret_cast<const Record*>(tile)[record_index(strip, slab / 2, UNITS)], slab % 2);
    } else if constexpr (WEIGHT_BITS == 8) {
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
            u32 bytes[4];
            load_matrices(bytes, shared_address(tile) + tile_offset(row, slab * 4 + k + second, BLOCK_N));
#pragma unroll
            for (int i = 0; i < 4; ++i)
                a[k + i / 2][i % 2] = e4m3_pair(bytes[i], 0), a[k + i / 2][i % 2 + 2] = e4m3_pair(bytes[i], 1);
        }
    } else {
#pragma unroll
        for (int k = 0; k < 4; ++k)
            load_matrices(a[k], shared_address(tile) + tile_offset(row, slab * 8 + 2 * k + second, BLOCK_N));
    }
}

// B fragments for tokens 8n .. 8n + 7, and steps k and k + 1 of a slab.
INLINE void load_inputs(u32 (&b)[4], const u8* stage, int slab, int k, int n) {
    load_matrices(b, shared_address(stage + INPUTS_AT) +
                         tile_offset(n * 8 + lane_index() % 8, slab * 8 + 2 * k + lane_index() / 8, BLOCK_M));
}

// `scale` is for a lane's two rows.
INLINE void add_scaled(float (&sums)[BLOCK_M / 2], const float (&part)[BLOCK_M / 2], float2 scale) {
#pragma unroll
    for (int i = 0; i < BLOCK_M / 2; ++i) sums[i] += part[i] * (i / 2 % 2 ? scale.y : scale.x);
}

// A warp multiplies COUNT strips, from `strip` on, by one slab of a stage's x, on mma.sync. Their sums lie in a row.
template <int COUNT = 1>
INLINE void multiply_slab(float* sums, const u8* stage, int strip, int slab) {
    u32 a[COUNT][4][4];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) load_fragments(a[i], stage, strip + i, slab);
#pragma unroll
    for (int k = 0; k < 4; k += 2)
#pragma unroll
        for (int n = 0; n < BLOCK_M / 8; ++n) {
            u32 b[4];
            load_inputs(b, stage, slab, k, n);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                mma(sums + i * BLOCK_M / 2 + n * 4, a[i][k], b[0], b[1]);
                mma(sums + i * BLOCK_M / 2 + n * 4, a[i][k + 1], b[2], b[3]);
            }
        }
}

// The same for int4 and very few tokens, where expanding weights costs more than multiplying them.
// Codes go in as they come out of their word, a second product takes their bias and zero point off,
// and the scale is applied to the sums.
INLINE void multiply_codes(float (&sums)[BLOCK_M / 2], const u8* stage, int strip, int slab) {
    constexpr int STEPS = GROUP < 64 ? 2 : 4;  // that share a scale
    const int lane = lane_index();
    const Int4Record& record = reinterpret_cast<const Int4Record*>(stage)[record_index(strip, slab / 2, UNITS)];
    const uint4 four = record.words[slab % 2][lane];
    const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int first = 0; first < 4; first += STEPS) {
        const uint2 group = record.groups[(slab % 2 * 64 + first * 16) / GROUP][lane / 4];
        const u32 upper = unbiasing_pair<4>(high_twice(group.x), 0), lower = unbiasing_pair<4>(high_twice(group.y), 1);
        const u32 offsets[4] = {upper, lower, upper, lower};
        float part[BLOCK_M / 2] = {};
#pragma unroll
        for (int k = first; k < first + STEPS; k += 2)
#pragma unroll
            for (int n = 0; n < BLOCK_M / 8; ++n) {
                u32 b[4];
                load_inputs(b, stage, slab, k, n);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    u32 a[4];
                    for (int reg = 0; reg < 4; ++reg) a[reg] = biased_pair<4>(words[k + i], reg);
                    mma(part + n * 4, a, b[2 * i], b[2 * i + 1]);
                    mma(part + n * 4, offsets, b[2 * i], b[2 * i + 1]);
                }
            }
        add_scaled(sums, part, {widen(u16(group.x)), widen(u16(group.y))});
    }
}

// FP8 products are summed a unit at a time, and then scaled in float. These are a lane's two rows' scales.
struct UnitScaler {
    const float* rows[2];
    int stride, last_unit;

    INLINE UnitScaler(const Fp8Scales& scales, const RowTile& tile, int strip, int depth)
        : stride(scales.scale_unit_stride), last_unit((depth - 1) / UNIT) {
        for (int half = 0; half < 2; ++half)
            rows[half] = scales.at(max(0, tile.source(strip * STRIP + lane_index() / 4 + 8 * half)), 0);
    }

    INLINE float2 fetch(int unit) const {
        const i64 offset = i64(min(unit, last_unit)) * stride;
        return {rows[0][offset], rows[1][offset]};
    }

    // Into L2. The four lanes that share these rows take turns.
    INLINE void prefetch(int first, int count) const {
        for (int unit = first + lane_index() % 4; unit < min(first + count, last_unit + 1); unit += 4)
            for (int half = 0; half < 2; ++half) prefetch_line(rows[half] + i64(unit) * stride);
    }
};
