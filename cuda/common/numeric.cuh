// Number types. No CUDA header is included anywhere, so kernels compile without a toolkit.
//
// BFLOAT16 (0 or 1) chooses the model's 16-bit type. The tensor cores' operands have that type too,
// unless FLOAT16_OPERANDS is set.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define INF __int_as_float(0x7f800000)

#if BFLOAT16
#define HALF_NAME "bf16"
#else
#define HALF_NAME "f16"
#endif

#if FLOAT16_OPERANDS
#define OPERAND_NAME "f16"
#else
#define OPERAND_NAME HALF_NAME
#endif

constexpr float LOG2_E = 1.4426950408889634f;

// One number of the model's type. Arithmetic is always in float.
struct Half {
    u16 bits;
};

INLINE float from_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

INLINE float from_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_bfloat16(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE u16 to_float16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE float widen(u16 bits) { return BFLOAT16 ? from_bfloat16(bits) : from_float16(bits); }

// Two Halves in a word, the first in the low bits.
INLINE u32 pack(float first, float second) {
    u32 word;
    asm("cvt.rn." HALF_NAME "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

INLINE u32 pack_operands(float first, float second) {
    u32 word;
    asm("cvt.rn." OPERAND_NAME "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

// N Halves that move in one access.
template <int N>
struct alignas(2 * N) Packed {
    u32 words[N / 2];

    INLINE float operator[](int i) const { return widen(u16(words[i / 2] >> (i % 2 * 16))); }
};

template <int N>
INLINE Packed<N> pack(const float (&values)[N]) {
    Packed<N> packed;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) packed.words[i] = pack(values[2 * i], values[2 * i + 1]);
    return packed;
}

template <int N>
INLINE Packed<N> load(const Half* source) {
    return *reinterpret_cast<const Packed<N>*>(source);
}

template <int N>
INLINE void store(Half* target, Packed<N> packed) {
    *reinterpret_cast<Packed<N>*>(target) = packed;
}

#if HOPPER
// Four e4m3 numbers in a word, the first in the low byte.
INLINE u32 pack_e4m3(float a, float b, float c, float d) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}
#endif

INLINE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// The sum of the first `count` of four numbers, and at least of one. The rest may hold anything.
INLINE float sum_of_first(float4 x, int count) {
    return x.x + (count > 1 ? x.y : 0) + (count > 2 ? x.z : 0) + (count > 3 ? x.w : 0);
}

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
