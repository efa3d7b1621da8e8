// How quantised matrices are stored. All formats are cut into units of 128 inputs, the last padded.
//
// Int4: an Int4Record for each unit of each strip of 16 rows. Those of two strips lie side by side,
// which makes whole lines of 128 bytes. A lane's word is its whole A fragment (mma.cuh) for 16 inputs:
// register j's pair is nibbles j and j + 4. GROUP (32 or 128) inputs share a zero and a scale.
//
// FP4 (FLOAT_CODES): an Fp4Record in the same places, with a scale for each GROUP inputs. Each half of a word has
// one e2m1 number for each register, with its bits where few operations move them into an operand: see Fp4Bits.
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

struct Fp4Record {
    uint4 words[UNIT / 64][32];
    u32 scales[UNIT / GROUP][STRIP / 2];  // row g in the low half, and row g + 8 in the high
};

#if FLOAT_CODES
using Record = Fp4Record;
#else
using Record = Int4Record;
#endif

INLINE u32 record_index(u32 strip, u32 unit, u32 units) { return (strip / 2 * units + unit) * 2 + strip % 2; }

// `group` is a row's entry in Int4Record::groups. Even registers are in row g, odd ones in row g + 8.
INLINE u32 int4_pair(u32 word, int reg, u32 group) {
    return fma_pairs(integer_pair<4>(word, reg, high_twice(group)), low_twice(group), SIGNS);
}

// A warp's A fragments for one slab of a record.
INLINE void expand_record(u32 (&a)[4][4], const Int4Record& record, int slab) {
    const uint4 four = record.words[slab][threadIdx.x % 32];
    const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const uint2 group = record.groups[(slab * 64 + k * 16) / GROUP][threadIdx.x % 32 / 4];
#pragma unroll
        for (int reg = 0; reg < 4; ++reg) a[k][reg] = int4_pair(words[k], reg, reg % 2 ? group.y : group.x);
    }
}

// Where register `reg`'s number lies in a half: its sign, its highest exponent bit, and the two bits below that.
// For the first three registers, one shift puts all four bits where bfloat16 has them.
struct Fp4Bits {
    int sign, high, low;

    __device__ constexpr Fp4Bits(int reg)
        : sign(reg < 3 ? 15 - 3 * reg : 14), high(reg < 3 ? 8 - 3 * reg : 13), low(reg < 3 ? 6 - 3 * reg : 10) {}

    __device__ constexpr u32 place(u32 code) const {
        return code >> 3 << sign | (code >> 2 & 1) << high | (code & 3) << low;
    }
};

// The bits of both halves from `from` on, `mask` wide, moved to `to`.
INLINE u32 moved(u32 word, int from, int to, u32 mask) {
    return (to >= from ? word << (to - from) : word >> (from - to)) & twice(mask << to);
}

// As in e4m3_pair, the bits go under the operand's fields, and a power of two makes up for the exponents' biases.
INLINE u32 fp4_pair(u32 word, int reg, u32 scales) {
    constexpr int LOW = MANTISSA_BITS - 1;
    const Fp4Bits at(reg);
    u32 bits;
    if (reg == 3) bits = moved(word, at.sign, 15, 1) | moved(word, at.high, LOW + 2, 1) | moved(word, at.low, LOW, 3);
    else if (BFLOAT16) bits = moved(word, at.low, LOW, 0x207);
    else bits = moved(word, at.sign, 15, 1) | moved(word, at.low, LOW, 7);
    return fma_pairs(fma_pairs(bits, twice(power_of_two(EXPONENT_BIAS - 1)), SIGNS), scales, SIGNS);
}

INLINE void expand_record(u32 (&a)[4][4], const Fp4Record& record, int slab) {
    const uint4 four = record.words[slab][threadIdx.x % 32];
    const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const u32 scales = record.scales[(slab * 64 + k * 16) / GROUP][threadIdx.x % 32 / 4];
#pragma unroll
        for (int reg = 0; reg < 4; ++reg)
            a[k][reg] = fp4_pair(words[k], reg, reg % 2 ? high_twice(scales) : low_twice(scales));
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
