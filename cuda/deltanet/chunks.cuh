// Prefill takes the recurrence a chunk at a time, as matrix products. A chunk is a sequence's tokens within one
// block of positions, so that the state can be saved at every multiple of 64.
//
// Let S be the state before the chunk, γᵢ the product of the decays up to token i, and Dᵢⱼ = γᵢ / γⱼ. Token i adds
// kᵢ uᵢᵀ to the state, where the u solve a triangular system:
//
//   U = T R,   R = β (V − γ K S),   T = D ⊙ (I + β tril(K Kᵀ, −1))⁻¹
//   O = γ Q S + P U,                P = D ⊙ tril(Q Kᵀ)
//   S ← γₙ S + Kᵀ (γₙ / γ) U,       for the last token n
//
// prepare.cu computes what does not depend on S, for all chunks at once. scan.cu then carries S through them.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "deltanet/layer.cuh"

constexpr int CHUNK = BLOCK_TOKENS;
constexpr int SLAB_BYTES = CHUNK * SLAB_ROW_BYTES;

struct Chunk {
    int token, count;
};

INLINE int chunk_count(const RecurrentWork& sequence) {
    return ceil_div(sequence.position % CHUNK + sequence.count, CHUNK);
}

INLINE Chunk chunk_of(const RecurrentWork& sequence, int index) {
    const int start = index * CHUNK - sequence.position % CHUNK;
    return {sequence.token + max(start, 0), min(start + CHUNK, sequence.count) - max(start, 0)};
}

// One token's factors in one value head.
struct alignas(16) Factors {
    float recalled;  // β γ
    float entering;  // γ
    float leaving;   // γₙ / γ
    float whole;     // γₙ
};

struct Prefill {
    Layer layer;
    Half* convolved;  // [tokens][channels]: Q, K and β V
    Half* triangles;  // [tokens][value heads][CHUNK]: a chunk's rows hold P on and below the diagonal, and Tᵀ above it
    float* factors;   // [tokens][value heads] Factors
    int sequences;    // no later item of the work is prefilling

    INLINE Half* convolved_at(int token, int kind, int head) const {
        return convolved + i64(token) * (2 + layer.group) * layer.key_heads * DIM + layer.first_channel(kind, head);
    }

    INLINE Half* triangle_at(int token, int head) const {
        return triangles + (i64(token) * layer.value_heads() + head) * CHUNK;
    }

    INLINE Factors* factors_at(int token, int head) const {
        return reinterpret_cast<Factors*>(factors) + i64(token) * layer.value_heads() + head;
    }

    // The step's chunk of that number, and its sequence. Past the last chunk, the count is not positive.
    INLINE Chunk find_chunk(int number, RecurrentWork& sequence) const {
        int low = 0;
        for (int high = sequences; high - low > 1;) {
            const int middle = (low + high) / 2;
            (layer.work[middle].first_chunk <= number ? low : high) = middle;
        }
        sequence = layer.work[low];
        return is_prefilling(sequence) ? chunk_of(sequence, number - sequence.first_chunk) : Chunk{0, 0};
    }
};

// The address that this lane gives ldmatrix for a tile's 16 × 16 block. The four matrices are its top left, top
// right, bottom left and bottom right.
INLINE u32 block_address(u32 tile, int row_block, int column_block) {
    const int lane = lane_index();
    return tile + tile_offset(16 * row_block + lane / 16 * 8 + lane % 8, 2 * column_block + lane / 8 % 2, CHUNK);
}

// c += a bᵀ for one block b, into the eight accumulators of 16 columns.
INLINE void times_transposed(float* c, const u32 (&a)[4], const u32 (&b)[4]) {
    mma(c, a, b[0], b[1]);
    mma(c + 4, a, b[2], b[3]);
}

// c += a b, for a block from load_matrices_transposed.
INLINE void times(float* c, const u32 (&a)[4], const u32 (&b)[4]) {
    mma(c, a, b[0], b[2]);
    mma(c + 4, a, b[1], b[3]);
}
