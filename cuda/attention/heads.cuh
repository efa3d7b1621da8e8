// Where heads live in a row of qkv, and how a head is normed and rotated.
#pragma once
#include "attention/pages.cuh"

// What every attention kernel is given.
struct Layer {
    const Half* qkv;  // [tokens][(group + 2) × kv_heads × HEAD_DIM]
    Half* out;        // [tokens][group × kv_heads × HEAD_DIM]
    u64 cache;        // the address of block 0
    i64 block_stride;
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

    INLINE const Half* input(int token, int kv_head, int member) const {
        return qkv + i64(token) * (group + 2) * kv_heads * HEAD_DIM + column(kv_head, member);
    }

    INLINE Half* output(int token, int head) const { return out + (i64(token) * group * kv_heads + head) * HEAD_DIM; }

    // The page of keys. The page of values follows it.
    INLINE u8* pages(int block, int kv_head) const {
        return reinterpret_cast<u8*>(cache) + block * block_stride + kv_head * 2 * PAGE_BYTES;
    }

    INLINE int first_visible(int position) const { return window ? max(0, position + 1 - window) : 0; }
};

// This lane's part of a head as the projection left it, with the angles that turn it. Reading is kept apart
// from turning so that several heads' reads can overlap.
struct RawPart {
    Packed<8> halves[2];
    float4 turns[4];  // two of (cos, sin) in each

    // `chunk(half)` is the address of this lane's chunk of that half.
    template <class Chunk>
    INLINE static RawPart read(const Layer& layer, int token, int member, Chunk chunk) {
        RawPart raw = {{load<8>(chunk(0)), load<8>(chunk(1))}};
        const float* angles = layer.rotary + i64(token) * HEAD_DIM + threadIdx.x % HEAD_LANES * 16;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            raw.turns[i] = member > layer.group ? float4{1, 0, 1, 0} : reinterpret_cast<const float4*>(angles)[i];
        return raw;
    }

    // Queries and keys are normed and rotated. Whole warps call this.
    INLINE HeadPart turned(const Layer& layer, int member) const {
        HeadPart part;
        float (&low)[8] = part.halves[0], (&high)[8] = part.halves[1];
#pragma unroll
        for (int i = 0; i < 8; ++i) low[i] = halves[0][i], high[i] = halves[1][i];
        if (layer.q_gamma) {
            const Half* gamma = (member < layer.group ? layer.q_gamma : layer.k_gamma) + threadIdx.x % HEAD_LANES * 8;
            const Packed<8> gamma_low = load<8>(gamma), gamma_high = load<8>(gamma + HEAD_DIM / 2);
            float squares = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
            const float scale = rsqrtf(sum_over_lanes<HEAD_LANES>(squares) / HEAD_DIM + layer.eps);
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (member <= layer.group) low[i] *= scale * gamma_low[i], high[i] *= scale * gamma_high[i];
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float cos = i % 2 ? turns[i / 2].z : turns[i / 2].x, sin = i % 2 ? turns[i / 2].w : turns[i / 2].y;
            const float first = low[i] * cos - high[i] * sin;
            high[i] = high[i] * cos + low[i] * sin;
            low[i] = first;
        }
        return part;
    }
};

INLINE RawPart read_head(const Layer& layer, int token, int kv_head, int member) {
    const Half* first = layer.input(token, kv_head, member) + threadIdx.x % HEAD_LANES * 8;
    return RawPart::read(layer, token, member, [&](int half) { return first + half * HEAD_DIM / 2; });
}

// A warp turns 16 rows of a swizzled tile, which holds one head of a work item's queries, into operands.
INLINE void turn_queries(const Layer& layer, const PrefillWork& work, u8* tile, int first_row) {
    constexpr int ROWS_AT_ONCE = 32 / HEAD_LANES, ROUNDS = 16 / ROWS_AT_ONCE;
    const auto row = [&](int round) { return first_row + round * ROWS_AT_ONCE + lane_index() / HEAD_LANES; };
    RawPart raw[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
        raw[round] = RawPart::read(layer, work.token + min(row(round), work.count - 1), 0, [&](int half) {
            return reinterpret_cast<const Half*>(tile + part_offset(PREFILL_TILE, row(round), half));
        });
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
        store_plain(tile, PREFILL_TILE, row(round), as_operands(raw[round].turned(layer, 0)));
}
