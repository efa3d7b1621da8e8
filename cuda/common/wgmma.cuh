// A warpgroup's asynchronous tensor-core product: C (64 × N) += A (64 × 16) B (16 × N).
//
// Warp w holds rows 16w .. 16w + 15 of C as N / 8 of mma.cuh's C fragments, side by side. So with
// g = lane / 4 and t = lane % 4, accumulator i is row 16w + g + 8 (i / 2 % 2), column
// 8 (i / 4) + 2t + i % 2.
#pragma once
#include "common/copy.cuh"

// Describes a swizzled tile in shared memory: groups of eight rows are 1,024 bytes apart.
// `slab_bytes` matters only to an operand that is read across slabs, as a transposed one is.
struct Operand {
    u64 bits;

    INLINE static Operand at(u32 address, int slab_bytes = 16) {
        constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32;
        return {SWIZZLE_128 | GROUP_STRIDE | u64(slab_bytes / 16) << 16 | (address & 0x3ffff) / 16};
    }

    INLINE Operand operator+(int bytes) const { return {bits + bytes / 16}; }
};

// Opens a batch of products, after their registers were last touched.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest PENDING batches.
template <int PENDING>
INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of accumulators across this point.
template <int N>
INLINE void pin(float (&c)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(c[i])::"memory");
}

// The same for fragments, which must be ready before their batch opens.
template <int N>
INLINE void pin(u32 (&a)[N][4]) {
#pragma unroll
    for (int i = 0; i < N * 4; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

// PTX wants every accumulator spelt out.
// clang-format off
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112 NAMES_96 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_128 NAMES_112 \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define BIND_8(i) BIND_4(i), BIND_4(i + 4)
#define BIND_16(i) BIND_8(i), BIND_8(i + 8)
#define BIND_32(i) BIND_16(i), BIND_16(i + 16)
#define BIND_48(i) BIND_32(i), BIND_16(i + 32)
#define BIND_64(i) BIND_32(i), BIND_32(i + 32)
#define BIND_80(i) BIND_64(i), BIND_16(i + 64)
#define BIND_96(i) BIND_64(i), BIND_32(i + 64)
#define BIND_112(i) BIND_64(i), BIND_48(i + 64)
#define BIND_128(i) BIND_64(i), BIND_64(i + 64)

#define WGMMA(N, COUNT) \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." OPERAND_NAME "." OPERAND_NAME " {" NAMES_##COUNT "}, "

// c = a bᵀ, plus c if `accumulate`. Tiles have k along their rows; `a` may be mma.cuh's A fragment instead.
// wgmma_down is c += a b, with k running down the rows of `b`. I0 .. I5 number the inputs.
#define DEFINE_WGMMA(N, COUNT, I0, I1, I2, I3, I4, I5)                                                \
    INLINE void wgmma(float(&c)[COUNT], Operand a, Operand b, bool accumulate) {                      \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I2 ", 0;" WGMMA(N, COUNT)                    \
                     "%" #I0 ", %" #I1 ", p, 1, 1, 0, 0; }"                                           \
                     : BIND_##COUNT(0)                                                                \
                     : "l"(a.bits), "l"(b.bits), "r"(int(accumulate)));                               \
    }                                                                                                 \
    INLINE void wgmma(float(&c)[COUNT], const u32(&a)[4], Operand b, bool accumulate) {               \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0;" WGMMA(N, COUNT)                    \
                     "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, 0; }"              \
                     : BIND_##COUNT(0)                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(int(accumulate))); \
    }                                                                                                 \
    INLINE void wgmma_down(float(&c)[COUNT], const u32(&a)[4], Operand b) {                           \
        asm volatile(WGMMA(N, COUNT) "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", 1, 1, 1, 1;" \
                     : BIND_##COUNT(0)                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits));                      \
    }

DEFINE_WGMMA(8, 4, 4, 5, 6, 7, 8, 9)
DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13)
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)
// clang-format on
