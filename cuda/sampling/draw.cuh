// Draws by the Gumbel-max trick: the token with the largest merit, logit / T + noise, is distributed as the
// softmax. A token's noise depends only on the seed, the position and the token.
//
// Without top-k most of the vocabulary may survive, which is too much for one block to read. So the scan
// leaves a summary of each chunk, and the block reads only the chunks that the summaries leave in doubt.
#pragma once
#include "common/layouts.cuh"
#include "common/philox.cuh"
#include "sampling/select.cuh"

// The rank, by merit, of the best of the live chunks' logits that reach the floor.
INLINE u64 draw(const LogitsRow& row, const Settings& settings, int position) {
    constexpr float HOPELESS = -20;  // noise lies between -2.9 and 16.7
    u64 best = 0;
    row.for_each_quad([&](int first, const float (&quad)[4]) {
        const u32 top = key_of(largest(quad));
        if (top < row.floor || row.tempered(top, settings.temperature) < HOPELESS) return;
        const uint4 random = philox(first / 4, position, settings.seed);
        const u32 words[4] = {random.x, random.y, random.z, random.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 key = key_of(quad[i]);
            if (key < row.floor) continue;
            const float noise = -logf(-logf(uniform(words[i])));
            best = max(best, ranked(key_of(row.tempered(key, settings.temperature) + noise), first + i));
        }
    });
    return max_over_block(best);
}

// Both are relative to the chunk's own largest logit.
struct alignas(8) ChunkSummary {
    float mass;  // Σ exp(logit / T)
    float lift;  // no merit is larger
};

// The whole warp takes part.
INLINE ChunkSummary summarize(const ChunkShare& share, u32 top_key, const Settings& settings, int position) {
    constexpr float ROUNDING = 1e-3f;  // far more than a merit or its bound can be off
    const float top = top_key == LOWEST_KEY ? 0 : logit_of(top_key), coldness = 1 / settings.temperature;
    const float mass = share.sum([&](float logit) { return exp2_fast((logit - top) * (coldness * LOG2_E)); });

    // One logarithm bounds a quad: its largest logit with its luckiest word, and -ln(-ln u) < -ln(1 - u).
    float lift = -INF;
#pragma unroll
    for (int q = 0; q < 4; ++q) {
        const uint4 random = philox(share.first_token(q) / 4, position, settings.seed);
        const float u = uniform(max(max(random.x, random.y), max(random.z, random.w)));
        lift = fmaxf(lift, (largest(share.quads[q]) - top) * coldness - __logf(1 - u));
    }
    return {sum_over_lanes<ChunkShare::LANES>(mass), max_over_lanes<ChunkShare::LANES>(lift) + ROUNDING};
}

// A row with its chunks' summaries.
struct SummarizedRow {
    LogitsRow row;
    const ChunkSummary* summaries;
    const Settings& settings;
    int position;

    INLINE float tempered_top(int chunk) const { return row.tempered(row.maxima[chunk], settings.temperature); }

    // No token of the chunk that reaches the floor has more merit.
    INLINE float hope(int chunk) const {
        return row.maxima[chunk] >= row.floor ? tempered_top(chunk) + summaries[chunk].lift : -INF;
    }

    // The best token that reaches the floor. It is nearly always in the few chunks with the most hope; if those
    // disappoint, their best merit says which others to read.
    INLINE int best_token() {
        constexpr float FIRST_REACH = 2;
        float most = -INF;
        for (int chunk = threadIdx.x; chunk < row.chunks; chunk += THREADS) most = fmaxf(most, hope(chunk));
        float bar = max_over_block(most) - FIRST_REACH;
        while (true) {
            row.choose([&](int chunk) { return hope(chunk) >= bar; });
            const u64 best = draw(row, settings, position);
            const float merit = logit_of(best >> 32);
            if (merit < bar) bar = merit;
            else return token_of(best);
        }
    }

    // Whether top-p keeps a logit: that is, whether those up to it have at least 1 - p of the mass. The count
    // stops as soon as they do. It is in integers, so the order of the additions cannot change the answer.
    INLINE bool in_nucleus(u32 key) {
        if (settings.top_p >= 1 || key == row.top_key) return true;
        float total = 0, of_lower_chunks = 0;
        for (int chunk = threadIdx.x; chunk < row.chunks; chunk += THREADS) {
            const float mass = __expf(tempered_top(chunk)) * summaries[chunk].mass;
            total += mass;
            if (row.maxima[chunk] <= key) of_lower_chunks += mass;
        }
        const float scale = WHOLE / sum_over_block(total);
        const u32 need = (1 - settings.top_p) * WHOLE, known = sum_over_block(of_lower_chunks) * scale;
        if (known >= need) return true;

        __shared__ u32 counted;
        if (threadIdx.x == 0) counted = known;
        row.choose([&](int chunk) { return row.maxima[chunk] > key; });
        const float limit = logit_of(key), top = logit_of(row.top_key), rate = LOG2_E / settings.temperature;
        const auto live_share = [&](int index) {
            return ChunkShare(row.logits, row.vocab, index < row.live_count ? row.live[index] : row.chunks);
        };
        const auto weigh = [&](const ChunkShare& share) {
            const float mass =
                share.sum([&](float logit) { return logit <= limit ? exp2_fast((logit - top) * rate) : 0; });
            return __float2uint_rn(mass * scale);
        };
        constexpr int AT_ONCE = 32 / ChunkShare::LANES;  // by a warp
        for (int first = warp_index() * 2 * AT_ONCE; first < row.live_count; first += THREADS / 32 * 2 * AT_ONCE) {
            const int index = first + lane_index() / ChunkShare::LANES;
            const ChunkShare one = live_share(index), other = live_share(index + AT_ONCE);  // their loads overlap
            const u32 weight = __reduce_add_sync(ALL_LANES, weigh(one) + weigh(other));
            if (__any_sync(ALL_LANES, lane_index() == 0 && atomicAdd(&counted, weight) + weight >= need)) break;
        }
        __syncthreads();
        return counted >= need;
    }

    // The best token that reaches the floor and that top-p keeps. This needs no cutoff: if the best of all is
    // outside the nucleus, so is every lower logit, and the floor rises above it. That happens -ln p times on average.
    INLINE int draw_from_nucleus() {
        while (true) {
            const int token = best_token();
            const u32 key = key_of(row.logits[token]);
            if (in_nucleus(key)) return token;
            row.floor = key + 1;
        }
    }
};
