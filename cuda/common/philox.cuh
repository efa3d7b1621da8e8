// Philox4x32-10 (Salmon et al., 2011): four random words as a pure function of a counter and a key.
#pragma once
#include "common/numeric.cuh"

INLINE uint4 philox(u32 counter_low, u32 counter_high, u64 key) {
    uint4 c = {counter_low, counter_high, 0, 0};
    u32 key_low = u32(key), key_high = u32(key >> 32);
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const u64 first = 0xD2511F53ull * c.x, second = 0xCD9E8D57ull * c.z;
        c = {u32(second >> 32) ^ c.y ^ key_low, u32(second), u32(first >> 32) ^ c.w ^ key_high, u32(first)};
        key_low += 0x9E3779B9;
        key_high += 0xBB67AE85;
    }
    return c;
}

// Uniform on (0, 1): never 0 or 1, so its logarithm is finite and negative.
INLINE float uniform(u32 word) { return (float(word >> 9) + 0.5f) * 0x1p-23f; }
