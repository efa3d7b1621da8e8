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

// (a & mask) | b in one instruction.
INLINE u32 mask_and_merge(u32 a, u32 mask, u32 b) {
    u32 d;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
    return d;
}

INLINE u32 low_twice(u32 word) { return __byte_perm(word, 0, 0x1010); }
INLINE u32 high_twice(u32 word) { return __byte_perm(word, 0, 0x3232); }

// Each half of `word` holds 16 / BITS codes. Returns code number `field` of both, minus a zero point,
// exactly. `offsets` is a pair of -(MAGIC + zero point).
template <int BITS>
INLINE u32 integer_pair(u32 word, int field, u32 offsets) {
    static_assert(BITS <= MANTISSA_BITS);
    return fma_pairs(mask_and_merge(word >> BITS * field, twice((1 << BITS) - 1), twice(MAGIC)), twice(power_of_two(0)), offsets);
}

// The e4m3 numbers in the high bytes of both halves, exactly. Their bits move under the operand's, and
// a power of two makes up for the difference in exponent bias, for subnormals too.
INLINE u32 e4m3_pair(u32 word) {
    constexpr int SHIFT = 11 - MANTISSA_BITS;
    return fma_pairs(mask_and_merge(word >> SHIFT, twice(0x7f00 >> SHIFT), word & SIGNS), twice(power_of_two(EXPONENT_BIAS - 7)), SIGNS);
}
