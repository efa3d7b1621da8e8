// Where heads live, in a row of qkv and in the KV cache, and how a head is normed and rotated.
//
// The cache is [block][KV head][keys, values][page]. A page is 64 tokens × HEAD_DIM, already stored as
// the swizzled tile of copy.cuh, so it reaches shared memory by plain contiguous copies.
#pragma once
#include "common/copy.cuh"
#include "common/layouts.cuh"
#include "common/threads.cuh"

constexpr int HEAD_SLABS = HEAD_DIM / SLAB_WIDTH;
constexpr int HEAD_CHUNKS = HEAD_DIM / 8;
constexpr int PAGE_SLAB_BYTES = BLOCK_TOKENS * SLAB_ROW_BYTES;
constexpr int PAGE_BYTES = HEAD_SLABS * PAGE_SLAB_BYTES;

// What every attention kernel is given.
struct Layer {
    Half* qkv;            // [tokens][(group + 2) × kv_heads × HEAD_DIM]
    Half* out;            // [tokens][group × kv_heads × HEAD_DIM]
    Half* cache;
    const int* blocks;
    const float* rotary;  // [tokens][HEAD_DIM / 2][cos, sin]
    const Half* q_gamma;  // null without Q/K norms
    const Half* k_gamma;
    float eps;
    float scale;          // of scores, times log₂ e
    int window;
    int kv_heads;
    int group;            // query heads to a KV head
    int interleaved;

    // A KV head's members are its queries (0 .. group - 1), its key (group) and its value (group + 1).
    INLINE int column(int kv_head, int member) const {
        if (interleaved) return (kv_head * (group + 2) + member) * HEAD_DIM;
        return (member < group ? kv_head * group + member : member * kv_heads + kv_head) * HEAD_DIM;
    }

    INLINE Half* input(int token, int kv_head, int member) const {
        return qkv + i64(token) * (group + 2) * kv_heads * HEAD_DIM + column(kv_head, member);
    }

    INLINE Half* output(int token, int head) const { return out + (i64(token) * group * kv_heads + head) * HEAD_DIM; }

    // The page of keys. The page of values follows it.
    INLINE u8* pages(int block, int kv_head) const {
        return reinterpret_cast<u8*>(cache) + (i64(block) * kv_heads + kv_head) * 2 * PAGE_BYTES;
    }

    INLINE int first_visible(int position) const { return window ? max(0, position + 1 - window) : 0; }
};

// RoPE pairs dimension i with i + HEAD_DIM / 2. So HEAD_LANES adjacent lanes share a head, and lane j
// holds chunk j of each half.
constexpr int HEAD_LANES = HEAD_CHUNKS / 2;

struct HeadPart {
    Packed<8> low, high;
};

// Reads this lane's part of a head: normed and rotated, unless it is a value. Whole warps call this.
INLINE HeadPart prepare_head(const Layer& layer, int token, int kv_head, int member) {
    const int first = threadIdx.x % HEAD_LANES * 8;
    const Half* head = layer.input(token, kv_head, member) + first;
    const HeadPart raw = {load<8>(head), load<8>(head + HEAD_DIM / 2)};
    float4 turns[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        turns[i] = reinterpret_cast<const float4*>(layer.rotary + i64(token) * HEAD_DIM + 2 * first)[i];

    float low[8], high[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) low[i] = raw.low[i], high[i] = raw.high[i];
    if (layer.q_gamma) {
        const Half* gamma = (member < layer.group ? layer.q_gamma : layer.k_gamma) + first;
        const HeadPart weight = {load<8>(gamma), load<8>(gamma + HEAD_DIM / 2)};
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
        const float scale = rsqrtf(sum_over_lanes<HEAD_LANES>(squares) / HEAD_DIM + layer.eps);
#pragma unroll
        for (int i = 0; i < 8; ++i) low[i] *= scale * weight.low[i], high[i] *= scale * weight.high[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float cos = i % 2 ? turns[i / 2].z : turns[i / 2].x, sin = i % 2 ? turns[i / 2].w : turns[i / 2].y;
        const float turned = low[i] * cos - high[i] * sin;
        high[i] = high[i] * cos + low[i] * sin;
        low[i] = turned;
    }
    return member > layer.group ? raw : HeadPart{pack(low), pack(high)};
}

// Writes this lane's part of a head as a row of a swizzled tile.
INLINE void store_head(u8* tile, int tile_rows, int row, HeadPart part) {
    const int chunk = threadIdx.x % HEAD_LANES;
    store(reinterpret_cast<Half*>(tile + tile_offset(row, chunk, tile_rows)), part.low);
    store(reinterpret_cast<Half*>(tile + tile_offset(row, chunk + HEAD_LANES, tile_rows)), part.high);
}
