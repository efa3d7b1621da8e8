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

// Orders by key, and then by falling token id.
INLINE u64 ranked(u32 key, int token) { return u64(key) << 32 | u32(~token); }
INLINE int token_of(u64 rank) { return ~u32(rank); }

// A warp finds the largest keys of chunks first .. first + COUNT - 1.
template <int COUNT>
INLINE void find_chunk_maxima(const float* logits, int vocab, int first, u32* maxima) {
    float values[COUNT * 4];
#pragma unroll
    for (int i = 0; i < COUNT * 4; ++i) {
        const int token = first * CHUNK + i * 32 + lane_index();
        values[i] = token < vocab ? logits[token] : -INF;
    }
#pragma unroll
    for (int c = 0; c < COUNT; ++c) {
        u32 key = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) key = max(key, key_of(values[4 * c + i]));
        key = __reduce_max_sync(ALL_LANES, key);
        if (lane_index() == 0 && (first + c) * CHUNK < vocab) maxima[first + c] = key;
    }
}

constexpr int BINS = 2048;
__shared__ u32 bins[BINS];  // outside the template below, so that its instances share them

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
    int* live;    // the chunks that reach the floor, in no fixed order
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

    // Raises the floor. The logits cannot be visited before the first call.
    INLINE void narrow(u32 key) {
        __shared__ int count;
        floor = max(floor, key);
        __syncthreads();
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
            if (maxima[chunk] >= floor) live[atomicAdd(&count, 1)] = chunk;
        __syncthreads();
        live_count = count;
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
