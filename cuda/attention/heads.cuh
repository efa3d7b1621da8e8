// Where heads live in a row of qkv, and how a head is normed and rotated.
#pragma once
#include "attention/pages.cuh"

// What every attention kernel is given.
struct Layer {
    Half* qkv;  // [tokens][(group + 2) × kv_heads × HEAD_DIM]
    Half* out;  // [tokens][group × kv_heads × HEAD_DIM]
    Half* cache;
    const int* blocks;
    const float* rotary;  // [tokens][HEAD_DIM / 2][cos, sin]
    const Half* q_gamma;  // null without Q/K norms
    const Half* k_gamma;
    float eps;
    float scale;  // of scores, times log₂ e
    int window;
    int kv_heads;
    int group;  // query heads to a KV head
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

// Reads this lane's part of a head: a query as operands, a key or a value as the cache holds it.
// Queries and keys are normed and rotated. Whole warps call this.
INLINE StoredPart prepare_head(const Layer& layer, int token, int kv_head, int member) {
    const int first = threadIdx.x % HEAD_LANES * 8;
    const bool is_value = member > layer.group;
    const Half* head = layer.input(token, kv_head, member) + first;
    const Packed<8> raw_low = load<8>(head), raw_high = load<8>(head + HEAD_DIM / 2);
    float4 turns[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        turns[i] = is_value ? float4{1, 0, 1, 0}
                            : reinterpret_cast<const float4*>(layer.rotary + i64(token) * HEAD_DIM + 2 * first)[i];

    HeadPart part;
    float (&low)[8] = part.halves[0], (&high)[8] = part.halves[1];
#pragma unroll
    for (int i = 0; i < 8; ++i) low[i] = raw_low[i], high[i] = raw_high[i];
    if (layer.q_gamma) {
        const Half* gamma = (member < layer.group ? layer.q_gamma : layer.k_gamma) + first;
        const Packed<8> gamma_low = load<8>(gamma), gamma_high = load<8>(gamma + HEAD_DIM / 2);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
        const float scale = rsqrtf(sum_over_lanes<HEAD_LANES>(squares) / HEAD_DIM + layer.eps);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (!is_value) low[i] *= scale * gamma_low[i], high[i] *= scale * gamma_high[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float cos = i % 2 ? turns[i / 2].z : turns[i / 2].x, sin = i % 2 ? turns[i / 2].w : turns[i / 2].y;
        const float turned = low[i] * cos - high[i] * sin;
        high[i] = high[i] * cos + low[i] * sin;
        low[i] = turned;
    }
    const StoredPart encoded = encode(part);
    return member < layer.group ? as_operands(part) : encoded;
}
