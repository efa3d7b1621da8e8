// Turning small codes into tensor-core operands, two at a time and without conversion instructions.
#pragma once
#include "common/numeric.cuh"

#if BFLOAT16 && !FLOAT16_OPERANDS
constexpr int MANTISSA_BITS = 7, EXPONENT_BIAS = 127;
#else
constexpr int MANTISSA_BITS = 10, EXPONENT_BIAS = 15;
#endif

__device__ constexpr u32 twice(u32 half) { return half << 16 | half; }
__device__ constexpr u32 power_of_two(int exponent) { return u32(EXPONENT_BIAS + exponent) << MANTISSA_BITS; }

constexpr u32 SIGNS = 0x80008000;  // also a pair of -0, which adds nothing

// The operand whose last mantissa bit is worth 1. A code OR-ed into its mantissa is added to it.
constexpr u32 MAGIC = power_of_two(MANTISSA_BITS);

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 d;
    asm("fma.rn." OPERAND_NAME "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

INLINE u32 add_pairs(u32 a, u32 b) { return fma_pairs(a, twice(power_of_two(0)), b); }

// (a & mask) | b in one instruction.
INLINE u32 mask_and_merge(u32 a, u32 mask, u32 b) {
    u32 d;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
    return d;
}

INLINE u32 low_twice(u32 word) { return __byte_perm(word, 0, 0x1010); }
INLINE u32 high_twice(u32 word) { return __byte_perm(word, 0, 0x3232); }

// Each half of `word` holds 16 / BITS codes. Returns code number `field` of both, plus a power of two.
// That is MAGIC, unless the mantissa has room for an odd field where it lies, which saves a shift.
template <int BITS>
INLINE u32 biased_pair(u32 word, int field) {
    static_assert(BITS <= MANTISSA_BITS);
    const int lift = field % 2 && 2 * BITS <= MANTISSA_BITS ? BITS : 0;
    return mask_and_merge(word >> (BITS * field - lift), twice((1 << BITS) - 1) << lift,
                          twice(power_of_two(MANTISSA_BITS - lift)));
}

// From a pair of -(MAGIC + zero point), the pair that turns `biased_pair` into code - zero point.
template <int BITS>
INLINE u32 unbiasing_pair(u32 offsets, int field) {
    if (field % 2 == 0 || 2 * BITS > MANTISSA_BITS) return offsets;
    return add_pairs(offsets, add_pairs(twice(MAGIC), twice(power_of_two(MANTISSA_BITS - BITS)) | SIGNS));
}

// Code number `field` of both halves, minus the zero point, exactly.
template <int BITS>
INLINE u32 integer_pair(u32 word, int field, u32 offsets) {
    return add_pairs(biased_pair<BITS>(word, field), unbiasing_pair<BITS>(offsets, field));
}

// The e4m3 numbers in bytes `first` and `first + 2`, exactly. Each is sign-extended to a half and moved
// under the operand's fields. A power of two makes up for the exponents' biases, for subnormals too.
INLINE u32 e4m3_pair(u32 word, int first) {
    constexpr int SHIFT = MANTISSA_BITS - 3;
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(0xa280 + 0x1111 * first));
    return fma_pairs(extended << SHIFT & (twice(0x7f << SHIFT) | SIGNS), twice(power_of_two(EXPONENT_BIAS - 7)), SIGNS);
}
