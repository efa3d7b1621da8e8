// What the kernels of latent attention share: the cache, the work lists and the rows.
//
// A token's cell is its normed latent and then its rotated key. A block of the cache is a swizzled tile
// (copy.cuh) of 64 cells. Every head's query has been carried into the cell's space, so a head's scores
// are products with whole cells, and its values are the latents. A row is one head of one token, and
// rows lie token after token in `absorbed`. A row's output, a mix of latents, takes its query's place.
#pragma once
#include "common/copy.cuh"
#include "common/layouts.cuh"
#include "common/threads.cuh"

constexpr int LATENT_DIM = 512;
constexpr int ROTARY_DIM = 64;
constexpr int CELL_DIM = LATENT_DIM + ROTARY_DIM;
constexpr int CELL_CHUNKS = CELL_DIM / 8;

// One launch takes one of the two work lists. The other is null.
struct LatentWork {
    const PrefillWork* prefill;
    const DecodeWork* decode;
    const int* blocks;
    u64 cache;  // the address of block 0
    i64 block_stride;
    Half* absorbed;  // [tokens][heads][CELL_DIM]
    int heads;

    // A prefill item is a single share. An unused item has no tokens.
    INLINE DecodeWork item(int index) const {
        if (prefill)
            return {prefill[index].token, prefill[index].position, prefill[index].table, 0, 1, prefill[index].count};
        return decode[index].splits ? decode[index] : DecodeWork{};
    }

    INLINE u8* block(const DecodeWork& item, int position) const {
        return reinterpret_cast<u8*>(cache) + blocks[item.table + position / BLOCK_TOKENS] * block_stride;
    }

    // The rows of an item's tokens.
    INLINE Half* row(const DecodeWork& item, int index) const {
        return absorbed + (i64(item.token) * heads + index) * CELL_DIM;
    }
};
