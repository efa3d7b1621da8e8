// Floats as unsigned keys, for integer comparisons and radix passes.
#pragma once
#include "common/numeric.cuh"

// Keys order like the floats they stand for, with NaN on top.
INLINE u32 key_of(float logit) {
    const u32 bits = __float_as_uint(logit + 0.0f);  // -0 becomes +0
    return logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

constexpr u32 LOWEST_KEY = 0x007fffff;    // of -inf
constexpr u32 INFINITE_KEY = 0xff800000;  // of +inf
