// Generation's per-request state: SlotState of tmcy/backend/layouts.py, and the rows that use it.
#pragma once
#include "common/layouts.cuh"

struct Slots {
    const Sample* samples;
    int* history;
    const Settings* settings;
    const Rule* rules;
    const int* prefixes;
    int history_stride;

    INLINE int* history_of(const Sample& sample) const { return history + i64(sample.slot) * history_stride; }

    INLINE Rule rule(const Sample& sample, int index) const { return rules[i64(sample.slot) * MAX_RULES + index]; }

    // Whether the tokens before this sample end with the rule's prefix.
    INLINE bool applies(const Rule& rule, const Sample& sample) const {
        if (rule.prefix_length > sample.length) return false;
        const int* tail = history_of(sample) + sample.length - rule.prefix_length;
        const int* prefix = prefixes + i64(sample.slot) * MAX_PREFIX_TOKENS + rule.prefix_start;
        for (int i = 0; i < rule.prefix_length; ++i)
            if (tail[i] != prefix[i]) return false;
        return true;
    }
};
