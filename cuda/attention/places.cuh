// Where heads lie in a row of qkv: `HeadPlaces` of tmcy/backend/attention.py.
#pragma once
#include "common/numeric.cuh"

enum Kind { QUERY, KEY, VALUE };

// Counted in heads.
struct Places {
    int total;
    int group_stride;
    int query_stride;
    int kv_stride;
    int key;
    int value;
    int gate;

    INLINE int query_column(int kv_head, int member) const {
        return (kv_head * group_stride + member * query_stride) * HEAD_DIM;
    }

    // `member` numbers the queries of a KV head.
    INLINE int column(Kind kind, int kv_head, int member) const {
        if (kind == QUERY) return query_column(kv_head, member);
        return ((kind == KEY ? key : value) + kv_head * kv_stride) * HEAD_DIM;
    }

    INLINE i64 row(int token) const { return i64(token) * (total * HEAD_DIM); }
};
