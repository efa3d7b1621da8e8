// A thread's data that is seldom used, and for which a kernel has no registers.
#pragma once
#include "common/numeric.cuh"

// An index that the compiler cannot see through keeps the value in local memory. Blocks are flat, so it is 0.
template <class T>
struct Local {
    T values[2];

    INLINE T& get() {
        int index;
        asm volatile("mov.u32 %0, %%tid.z;" : "=r"(index));
        return values[index];
    }
};
