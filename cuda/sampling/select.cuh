// Finding thresholds in a row of logits without sorting it. One block of THREADS threads owns the row.
//
// Top-k and top-p ask the same question: what is the largest logit such that those at or above it
// weigh enough? A logit weighs 1 for top-k, and its probability for top-p. Radix selection answers it
// in three passes. Weights are integers, so the order of atomic additions cannot change the answer.
//
// The row is cut into chunks of 128 logits. Asking the question of the chunks' maxima alone gives a
// lower bound for the answer, and chunks below that bound are never read again.
#pragma once
#include "common/keys.cuh"
#include "common/threads.cuh"

constexpr int THREADS = 512;
constexpr int CHUNK = 128;
constexpr float WHOLE = 0x1p31f;  // a probability of 1, as a weight

// Orders by key, and then by falling token id.
INLINE u64 ranked(u32 key, int token) { return u64(key) << 32 | u32(~token); }
INLINE int token_of(u64 rank) { return ~u32(rank); }

// NaN if any of them is.
INLINE float largest(const float (&quad)[4]) {
    float top = quad[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(quad[i]));
    return top;
}

// One lane's four quads of a chunk that eight lanes share. Logits past the vocabulary are -inf.
struct ChunkShare {
    static constexpr int LANES = 8;
    int chunk;
    float quads[4][4];

    INLINE int first_token(int quad) const { return chunk * CHUNK + (quad * LANES + threadIdx.x % LANES) * 4; }

    INLINE ChunkShare(const float* logits, int vocab, int chunk) : chunk(chunk) {
        if ((chunk + 1) * CHUNK <= vocab && u64(logits) % sizeof(float4) == 0) {
#pragma unroll
            for (int q = 0; q < 4; ++q) {
                const float4 quad = *reinterpret_cast<const float4*>(logits + first_token(q));
                quads[q][0] = quad.x, quads[q][1] = quad.y, quads[q][2] = quad.z, quads[q][3] = quad.w;
            }
        } else {
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int token = first_token(i / 4) + i % 4;
                quads[i / 4][i % 4] = token < vocab ? logits[token] : -INF;
            }
        }
    }

    // Σ term(logit) over this lane's logits.
    template <class Term>
    INLINE float sum(Term term) const {
        float total = 0;
#pragma unroll
        for (const auto& quad : quads) total += term(quad[0]) + term(quad[1]) + (term(quad[2]) + term(quad[3]));
        return total;
    }

    // The whole chunk's largest key. The whole warp takes part.
    INLINE u32 top_key() const {
        const float tops[4] = {largest(quads[0]), largest(quads[1]), largest(quads[2]), largest(quads[3])};
        return max_over_lanes<LANES>(key_of(largest(tops)));
    }
};

constexpr int BINS = 2048;
// These are outside the templates below, so that their instances share them.
__shared__ u32 bins[BINS];
__shared__ int chosen_chunks;

// The largest key such that the items at or above it weigh at least `need`; 0 if all of them do not.
// `items(offer)` calls offer(key, weight) once for each item, from any threads.
template <class Items>
INLINE u32 radix_select(u32 need, Items items) {
    constexpr int OWN = BINS / THREADS;
    __shared__ u32 warp_sums[THREADS / 32], found_prefix, found_need;
    const int top_bin = BINS - 1 - threadIdx.x * OWN;  // thread 0 owns the highest bins
    u32 prefix = 0;

#pragma unroll 1
    for (int pass = 0; pass < 3; ++pass) {
        const int shift = 22 - 11 * pass;
        const u32 settled = pass ? ~0u << (shift + 11) : 0;
        for (int i = 0; i < OWN; ++i) bins[top_bin - i] = 0;
        __syncthreads();
        if (threadIdx.x == 0) found_need = 0;
        items([&](u32 key, u32 weight) {
            if ((key & settled) == prefix && weight) atomicAdd(bins + (key >> shift) % BINS, weight);
        });
        __syncthreads();

        u32 own = 0;
        for (int i = 0; i < OWN; ++i) own += bins[top_bin - i];
        u32 through = own;  // the weight from the top through this thread's bins
        for (int distance = 1; distance < 32; distance *= 2) {
            const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
            if (lane_index() >= distance) through += earlier;
        }
        if (lane_index() == 31) warp_sums[threadIdx.x / 32] = through;
        __syncthreads();
        through += __reduce_add_sync(ALL_LANES, lane_index() < threadIdx.x / 32 ? warp_sums[lane_index()] : 0);

        u32 above = through - own;
        if (above < need && need <= through) {
            int bin = top_bin;
            while (above + bins[bin] < need) above += bins[bin--];
            found_prefix = prefix | u32(bin) << shift;
            found_need = need - above;
        }
        __syncthreads();
        if (found_need == 0) return 0;
        prefix = found_prefix, need = found_need;
    }
    return prefix;
}

// A row of logits, narrowed step by step to those at or above `floor`.
// Dynamic shared memory holds two words a chunk.
struct LogitsRow {
    const float* logits;
    int vocab, chunks;
    u32* maxima;  // the caller fills these, then calls `open`
    int* live;    // the chunks that are read, in no fixed order
    int live_count;
    u32 floor, top_key;

    INLINE LogitsRow(const float* logits, int vocab) : logits(logits), vocab(vocab), chunks(ceil_div(vocab, CHUNK)) {
        extern __shared__ u32 row_memory[];
        maxima = row_memory;
        live = reinterpret_cast<int*>(row_memory + chunks);
    }

    INLINE void open() {
        __syncthreads();
        u32 key = 0;
        for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS) key = max(key, maxima[chunk]);
        top_key = max_over_block(key);
        floor = LOWEST_KEY;
    }

    // Makes the chunks that are `wanted(chunk)` the live ones. No logit can be visited before the first call.
    template <class Wanted>
    INLINE void choose(Wanted wanted) {
        __syncthreads();
        if (threadIdx.x == 0) chosen_chunks = 0;
        __syncthreads();
        for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
            if (wanted(chunk)) live[atomicAdd(&chosen_chunks, 1)] = chunk;
        __syncthreads();
        live_count = chosen_chunks;
    }

    // Raises the floor, and chooses the chunks that reach it.
    INLINE void narrow(u32 key) {
        floor = max(floor, key);
        choose([&](int chunk) { return maxima[chunk] >= floor; });
    }

    // Calls visit(first token, logits) for the live chunks, four tokens to a lane.
    template <class Visit>
    INLINE void for_each_quad(Visit visit) const {
        constexpr int WARPS = THREADS / 32, AT_ONCE = 4;  // chunks whose loads overlap
        for (int base = threadIdx.x / 32; base < live_count; base += WARPS * AT_ONCE) {
            int first[AT_ONCE];
            float quads[AT_ONCE][4];
#pragma unroll
            for (int c = 0; c < AT_ONCE; ++c) {
                first[c] = base + c * WARPS < live_count ? live[base + c * WARPS] * CHUNK + lane_index() * 4 : vocab;
#pragma unroll
                for (int i = 0; i < 4; ++i) quads[c][i] = first[c] + i < vocab ? logits[first[c] + i] : -INF;
            }
#pragma unroll
            for (int c = 0; c < AT_ONCE; ++c)
                if (first[c] < vocab) visit(first[c], quads[c]);
        }
    }

    // Calls visit(token, key) for the logits that reach the floor.
    template <class Visit>
    INLINE void for_each(Visit visit) const {
        for_each_quad([&](int first, const float (&quad)[4]) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (key_of(quad[i]) >= floor && first + i < vocab) visit(first + i, key_of(quad[i]));
        });
    }

    // Keeps the fewest logits, and their ties, whose `weigh(key)` adds up to `need`; all, if none do.
    template <class Weigh>
    INLINE void keep(u32 need, Weigh weigh) {
        narrow(radix_select(need, [&](auto offer) {
            for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
                if (maxima[chunk] >= floor) offer(maxima[chunk], weigh(maxima[chunk]));
        }));
        narrow(radix_select(need, [&](auto offer) { for_each([&](int, u32 key) { offer(key, weigh(key)); }); }));
    }

    INLINE void keep_top(int count) {
        keep(count, [](u32) { return 1u; });
    }

    // The logit relative to the largest, over the temperature.
    INLINE float tempered(u32 key, float temperature) const {
        return (logit_of(key) - logit_of(top_key)) * (1 / temperature);
    }

    // Σ exp(tempered) over the logits that reach the floor, added in fixed point.
    INLINE float mass(float temperature) const {
        u64 sum = 0;
        for_each([&](int, u32 key) { sum += __float2ull_rn(__expf(tempered(key, temperature)) * 0x1p40f); });
        return __ull2float_rn(sum_over_block(sum)) * 0x1p-40f;
    }
};
