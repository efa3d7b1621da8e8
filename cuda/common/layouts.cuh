// The records of tmcy/backend/layouts.py, which documents them, and one that kernels pass each other.
#pragma once
#include "common/numeric.cuh"

constexpr int BLOCK_TOKENS = 64;
constexpr int PREFILL_TILE = 128;
constexpr int MAX_LOGPROBS = 1024;
constexpr int MAX_RULES = 2048;
constexpr int MAX_PREFIX_TOKENS = 4096;
constexpr int PADDING = -1;

struct Row {
    int slot, token, count, position, follows, rope_length, sample, samples, logprobs_at, table, first_item, items;
};

struct Token {
    int slot, position, rope_length;
};

struct DecodeWork {
    int token, position, table, split, splits, count;
};

struct PrefillWork {
    int token, position, table, count;
};

struct SharedWork {
    int first_member, members, table, first_block, end_block, share;
};

struct SharedPrefix {
    int blocks, first_record, shares;
};

struct RecurrentWork {
    int token, position, table, count, first_chunk, sample;
};

struct Sample {
    int token, slot, length, logprobs_at;
};

struct Settings {
    u64 seed;
    float temperature;
    int top_k;
    float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    int prompt_length, min_length, max_length, logprobs, processed_logprobs, guided, rule_count;
};

enum RuleKind { BIAS, BAN, HOLD, STOP_AT };

struct Rule {
    int kind, token;
    float value;
    int prefix_start, prefix_length;
};

enum Outcome { CONTINUE, STOP, LENGTH, NOT_FINITE, NOTHING_ALLOWED, DISCARDED };

struct SampledToken {
    int token, outcome;
};

struct Logprob {
    int token;
    float value;
};

// The tokens of a GEMM's tile. With experts, tokens are sorted by expert and tiles come from a list,
// in which unused entries have count 0.
struct TokenTile {
    int expert, first, count;
};
