// Reading a head from a row of qkv, and norming and rotating it.
//
// HEAD_LANES adjacent lanes share a head, and each holds two chunks of eight dimensions. RoPE pairs
// dimension i with i + ROTARY_DIM / 2, so the first lanes take such a pair of chunks each, and the others
// take the rest. Lane j stores its chunks as numbers j and HEAD_LANES + j. Under partial RoPE that
// reorders the dimensions of queries and of keys alike, which changes no score. Values keep their order.
#pragma once
#include "attention/pages.cuh"
#include "attention/places.cuh"

// What every attention kernel is given.
struct Layer {
    const Half* qkv;
    Half* out;  // [tokens][group × kv_heads × HEAD_DIM]
    u64 cache;  // the address of block 0
    i64 block_stride;
    const int* blocks;
    const float* rotary;  // [tokens][ROTARY_DIM / 2][cos, sin]
    const Half* q_gamma;  // null for a norm without a weight
    const Half* k_gamma;
    const Half* sinks;  // or null
    Places places;
    int normed_kinds;    // the kinds below this are normed
    float gamma_offset;  // 1 for centred norms
    float eps;
    float scale;         // of scores, times log₂ e
    float query_growth;  // with QUERY_GROWTH_PERIOD
    int window;
    int kv_heads;
    int group;  // query heads to a KV head

    INLINE const Half* input(int token, Kind kind, int kv_head, int member = 0) const {
        return qkv + places.row(token) + places.column(kind, kv_head, member);
    }

    INLINE const Half* gate(int token, int kv_head, int member) const {
        return input(token, QUERY, kv_head, member) + places.gate * HEAD_DIM;
    }

    INLINE Half* output(int token, int head) const { return out + (i64(token) * group * kv_heads + head) * HEAD_DIM; }

    // The page of keys. The page of values follows it.
    INLINE u8* pages(int block, int kv_head) const {
        return reinterpret_cast<u8*>(cache) + block * block_stride + kv_head * 2 * PAGE_BYTES;
    }

    INLINE int first_visible(int position) const { return window ? max(0, position + 1 - window) : 0; }

    // In the units of scaled scores.
    INLINE float sink(int head) const { return widen(sinks[head].bits) * LOG2_E; }
};

constexpr int ROTARY_LANES = ROTARY_DIM / 16;

INLINE int head_lane() { return threadIdx.x % HEAD_LANES; }

// Which chunk of the head, in its natural order, is this lane's first or second.
INLINE int source_chunk(Kind kind, int half) {
    if (ROTARY_LANES == HEAD_LANES || kind == VALUE) return head_lane() + half * HEAD_LANES;
    if (head_lane() < ROTARY_LANES) return head_lane() + half * ROTARY_LANES;
    return head_lane() + (half ? HEAD_LANES : ROTARY_LANES);
}

INLINE bool is_padding(int chunk) { return HEAD_DIM < STORED_DIM && chunk >= HEAD_DIM / 8; }

// This lane's two chunks of a head, or zeros where they are padding. `address(chunk)` is where a chunk lies.
struct LaneChunks {
    Packed<8> halves[2] = {};

    template <class Address>
    INLINE static LaneChunks read(Kind kind, Address address) {
        LaneChunks own;
#pragma unroll
        for (int half = 0; half < 2; ++half)
            if (const int chunk = source_chunk(kind, half); !is_padding(chunk))
                own.halves[half] = load<8>(address(chunk));
        return own;
    }

    INLINE static LaneChunks read(Kind kind, const Half* head) {
        return read(kind, [&](int chunk) { return head + chunk * 8; });
    }
};

// This lane's part of a head's norm, which multiplies by `gamma` + `offset`.
struct HeadNorm {
    LaneChunks gamma;
    float offset = 1;

    INLINE HeadNorm(const Layer& layer, Kind kind) {
        if (const Half* weights = kind == QUERY ? layer.q_gamma : kind == KEY ? layer.k_gamma : nullptr)
            gamma = LaneChunks::read(kind, weights), offset = layer.gamma_offset;
    }

    // Whole warps call this.
    INLINE void apply(HeadPart& part, const Layer& layer, Kind kind) const {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            squares += part.halves[0][i] * part.halves[0][i] + part.halves[1][i] * part.halves[1][i];
        squares = sum_over_lanes<HEAD_LANES>(squares);
        const float scale = kind < layer.normed_kinds ? rsqrtf(squares * (1.0f / HEAD_DIM) + layer.eps) : 1;
#pragma unroll
        for (int i = 0; i < 16; ++i)
            part.halves[i / 8][i % 8] *= fmaf(scale, gamma.halves[i / 8][i % 8], scale * offset);
    }
};

// This lane's angles for a token.
INLINE const float4* angles_of(const Layer& layer, int token) {
    return reinterpret_cast<const float4*>(layer.rotary + i64(token) * ROTARY_DIM) + head_lane() * 4;
}

// This lane's part of a head as the projection left it, with the angles that turn it. Reading is kept apart
// from turning so that several heads' reads can overlap.
struct RawPart {
    LaneChunks chunks;
    float4 turns[4];  // two of (cos, sin) in each

    INLINE static RawPart read(Kind kind, LaneChunks chunks, const float4* angles) {
        RawPart raw = {chunks};
#pragma unroll
        for (int i = 0; i < 4; ++i)
            raw.turns[i] = kind != VALUE && head_lane() < ROTARY_LANES ? angles[i] : float4{1, 0, 1, 0};
        return raw;
    }

    // Normed and rotated. Whole warps call this.
    INLINE HeadPart turned(const Layer& layer, Kind kind, const HeadNorm& norm, int position) const {
        HeadPart part = {{}, {is_padding(source_chunk(kind, 0)), is_padding(source_chunk(kind, 1))}};
        float (&low)[8] = part.halves[0], (&high)[8] = part.halves[1];
#pragma unroll
        for (int i = 0; i < 8; ++i) low[i] = chunks.halves[0][i], high[i] = chunks.halves[1][i];
        if (layer.normed_kinds) norm.apply(part, layer, kind);
#pragma unroll
        for (int i = 0; ROTARY_DIM && i < 8; ++i) {
            const float cos = i % 2 ? turns[i / 2].z : turns[i / 2].x, sin = i % 2 ? turns[i / 2].w : turns[i / 2].y;
            const float first = low[i] * cos - high[i] * sin;
            high[i] = high[i] * cos + low[i] * sin;
            low[i] = first;
        }
#if QUERY_GROWTH_PERIOD
        const float growth = kind == QUERY ? 1 + layer.query_growth * __logf(1 + position / QUERY_GROWTH_PERIOD) : 1;
#pragma unroll
        for (int i = 0; i < 8; ++i) low[i] *= growth, high[i] *= growth;
#endif
        return part;
    }
};

// Up to `rows` tokens of a work item, from `first_row` on. The count is not positive if it has none of them.
INLINE PrefillWork tokens_of(const PrefillWork& work, int first_row, int rows) {
    return {work.token + first_row, work.position + first_row, work.table, min(work.count - first_row, rows)};
}

// A lane's angles for a warp's ROWS queries, read before they are needed.
template <int ROWS>
struct QueryAngles {
    static constexpr int ROWS_AT_ONCE = 32 / HEAD_LANES;
    float4 turns[ROWS / ROWS_AT_ONCE][4];

    INLINE void read(const Layer& layer, const PrefillWork& work, int first_row) {
#pragma unroll
        for (int round = 0; round < ROWS / ROWS_AT_ONCE; ++round) {
            const int row = min(first_row + round * ROWS_AT_ONCE + lane_index() / HEAD_LANES, work.count - 1);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                turns[round][i] = head_lane() < ROTARY_LANES ? angles_of(layer, work.token + row)[i] : float4{};
        }
    }
};

// A warp turns ROWS of a work item's queries in one head into operands, in a swizzled tile of TILE_ROWS.
// With IN_PLACE the tile holds them already.
template <int TILE_ROWS, int ROWS, bool IN_PLACE>
INLINE void turn_queries(const Layer& layer, const PrefillWork& work, int head, u8* tile, int first_row,
                         const QueryAngles<ROWS>* early = nullptr) {
    constexpr int ROWS_AT_ONCE = 32 / HEAD_LANES, ROUNDS = ROWS / ROWS_AT_ONCE < 4 ? ROWS / ROWS_AT_ONCE : 4;
    const HeadNorm norm(layer, QUERY);
#pragma unroll 1
    for (int done = 0; done < ROWS; done += ROUNDS * ROWS_AT_ONCE) {
        const auto row = [&](int round) { return first_row + done + round * ROWS_AT_ONCE + lane_index() / HEAD_LANES; };
        RawPart raw[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int token = work.token + min(row(round), work.count - 1);
            const auto address = [&](int chunk) {
                if (IN_PLACE) return reinterpret_cast<const Half*>(tile + tile_offset(row(round), chunk, TILE_ROWS));
                return layer.input(token, QUERY, head / layer.group, head % layer.group) + chunk * 8;
            };
            const float4* angles = early ? early->turns[round] : angles_of(layer, token);
            raw[round] = RawPart::read(QUERY, LaneChunks::read(QUERY, address), angles);
        }
        if (ROTARY_LANES % HEAD_LANES) __syncwarp();  // lanes write where others have read
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round)
            store_plain(tile, TILE_ROWS, row(round),
                        as_operands(raw[round].turned(layer, QUERY, norm, work.position + row(round))));
    }
}
