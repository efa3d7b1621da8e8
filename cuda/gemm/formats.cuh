// How quantised matrices are stored. Both formats are cut into units of 128 inputs, the last padded.
//
// Int4: an Int4Record for each unit of each strip of 16 rows. Those of two strips lie side by side,
// which makes whole lines of 128 bytes. A lane's word is its whole A fragment (mma.cuh) for 16 inputs:
// register j's pair is nibbles j and j + 4. GROUP (32 or 128) inputs share a zero and a scale.
//
// FP8: row-major bytes, so that cuBLASLt can read them too. Within every 16 inputs, the first and the
// second eight are interleaved, which makes the four bytes that ldmatrix gives a lane its two pairs of an
// A fragment. Float scales lie apart.
#pragma once
#include "common/codes.cuh"

constexpr int UNIT = 128;
constexpr int STRIP = 16;

struct Int4Record {
    uint4 words[UNIT / 64][32];             // [slab][lane], a word for each 16 inputs
    uint2 groups[UNIT / GROUP][STRIP / 2];  // rows g and g + 8: the scale in the low half, -(MAGIC + zero) in the high
};

INLINE u32 record_index(u32 strip, u32 unit, u32 units) { return (strip / 2 * units + unit) * 2 + strip % 2; }

// `group` is a row's entry in Int4Record::groups. Even registers are in row g, odd ones in row g + 8.
INLINE u32 int4_pair(u32 word, int reg, u32 group) {
    return fma_pairs(integer_pair<4>(word, reg, high_twice(group)), low_twice(group), SIGNS);
}

// A warp's A fragments for one slab of a record.
INLINE void expand_int4(u32 (&a)[4][4], const Int4Record& record, int slab) {
    const uint4 four = record.words[slab][threadIdx.x % 32];
    const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const uint2 group = record.groups[(slab * 64 + k * 16) / GROUP][threadIdx.x % 32 / 4];
#pragma unroll
        for (int reg = 0; reg < 4; ++reg) a[k][reg] = int4_pair(words[k], reg, reg % 2 ? group.y : group.x);
    }
}

// Where input `column` of an FP8 row is stored.
INLINE int fp8_place(int column) { return (column & ~15) | column % 8 * 2 | column / 8 % 2; }

struct Fp8Scales {
    float* weight_scales;
    int scale_row_shift;  // 2^shift rows share a scale
    int scale_row_stride;
    int scale_unit_stride;

    INLINE float* at(int row, int unit) const {
        return weight_scales + i64(row >> scale_row_shift) * scale_row_stride + i64(unit) * scale_unit_stride;
    }
};
