from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.paged import DRAFTS, EDGES, NanCache, plan_steps
from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, ProjectionNorms, QkvLayout, Rope
from tmcy.backend.layouts import BLOCK_TOKENS, StepPlan

pytestmark = pytest.mark.gpu


def shape_of(rig, heads, kv_heads, head_dim, rotary_dim=None, **others):
    return AttentionShape(
        rig.dtype, heads, kv_heads, head_dim, head_dim if rotary_dim is None else rotary_dim, **others
    )


def check(rig, sequences, shape, params, *, splits=1, pieces=1, query_tokens=1, skipped_blocks=0, write_alone=False):
    """Runs the steps on a cache of NaN with shuffled blocks, which the GPU keeps after `skipped_blocks` others.

    A layer that only reads the cache follows one that writes it, which with `write_alone` does nothing else.
    """
    shapes = [shape] if shape.writes_cache else [replace(shape, layout=QkvLayout.QKV), shape]
    (plans, blocks), steps = plan_steps(rig, sequences, params.window, splits=splits, query_tokens=query_tokens), []
    for counts, plan in zip(zip(*sequences, strict=True), plans, strict=True):
        angles = rig.rng.uniform(0, 7, (sum(counts) + 1, shape.rotary_dim // 2))
        if shape.kv_bits < 16:  # quarter turns are exact, so both sides round keys to the same codes
            angles = np.pi / 2 * angles.round()
        qkvs = [rig.normal(len(angles), each.qkv_width) for each in shapes]
        if write_alone:
            qkvs[0] = qkvs[0][:, shape.heads * shape.head_dim :].copy()
        for qkv in qkvs:
            qkv[-1] = np.nan  # a padding token
        steps.append((qkvs, np.stack([np.cos(angles), np.sin(angles)], -1).round(9).astype(np.float32), plan))

    def run(side):
        layers = [
            side.device.attention_ops(each, side.arena, max_rows=64, max_query_tokens=query_tokens) for each in shapes
        ]
        skipped = skipped_blocks if side is rig.gpu else 0
        cache = NanCache(side, shape, blocks, skipped)
        own_params, outs = side.put(params), []
        for qkvs, rotary, plan in steps:
            plan = side.put(replace(plan, blocks=plan.blocks + np.int32(skipped)))
            for ops in layers:  # a layer that has room for more items cuts them into pieces
                ops.split_policy = replace(ops.split_policy, items=pieces * len(plan.decode_work))
            rotary = side.put_exact(rotary) if shape.rotary_dim else None
            arrays = [(side.put(qkv), side.nans(len(qkv), shape.heads * shape.head_dim)) for qkv in qkvs]
            for ops, (qkv, out) in zip(layers, arrays, strict=True):
                if write_alone and ops is layers[0]:
                    ops.write_cache(qkv, own_params, rotary, cache.blocks, plan)
                    side.get(out)  # waits for it
                else:
                    ops.attend(qkv, own_params, rotary, cache.blocks, plan, out=out)
            outs.append(side.get(out))
        cache.assert_gaps_untouched()
        return outs

    for got, want in zip(*rig.both(run), strict=True):
        assert np.isnan(got[-1]).all()
        rig.assert_close(got[:-1], want[:-1], slack=4)


def head_norms(rig, head_dim, *, centred=False, **others):
    return HeadNorms(1e-6, *rig.normal(2, head_dim, mean=1 - centred, std=0.2), centred=centred, **others)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 128), (9, 3, 64), (16, 1, 128), (2, 2, 64)])
def test_prefill_and_decode_in_mixed_steps(rig, heads, kv_heads, head_dim):
    check(rig, EDGES, shape_of(rig, heads, kv_heads, head_dim), AttentionParams(head_dim**-0.5))


@pytest.mark.parametrize("window", [0, 100])
def test_the_shorter_tiles_of_a_card_with_an_a100s_shared_memory(fine_rig, monkeypatch, window):
    monkeypatch.setattr(fine_rig.gpu.device.launcher, "shared_bytes_per_multiprocessor", 164 << 10)
    check(fine_rig, EDGES, shape_of(fine_rig, 4, 2, 128), AttentionParams(0.1, window))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("splits", [2, 11])
def test_split_decode_with_shares_that_may_be_empty(rig, splits, head_dim):
    check(rig, EDGES, shape_of(rig, 14, 2, head_dim), AttentionParams(0.1), splits=splits)


@pytest.mark.parametrize(("window", "head_dim"), [(1, 64), (64, 128), (100, 64), (300, 128)])
def test_sliding_window(rig, window, head_dim):
    check(rig, EDGES, shape_of(rig, 2, 1, head_dim), AttentionParams(0.1, window), splits=2)


@pytest.mark.parametrize(("head_dim", "layout"), [(128, QkvLayout.QKV), (64, QkvLayout.INTERLEAVED)])
def test_head_norms_and_head_order(rig, head_dim, layout):
    params = AttentionParams(head_dim**-0.5, norms=head_norms(rig, head_dim))
    check(rig, EDGES, shape_of(rig, 6, 2, head_dim, layout=layout), params)


@pytest.mark.parametrize("kv_bits", [8, 4])
@pytest.mark.parametrize(("head_dim", "window"), [(128, 0), (64, 100)])
def test_quantised_cache(rig, head_dim, window, kv_bits):
    check(rig, EDGES, shape_of(rig, 4, 2, head_dim, kv_bits=kv_bits), AttentionParams(head_dim**-0.5, window), splits=2)


@pytest.mark.parametrize("kv_bits", [16, 8, 4])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(64, 64), (96, 96), (128, 96), (256, 64), (512, 512)])
def test_every_head_size_and_cache_with_one_token_a_row_and_with_several(fine_rig, head_dim, rotary_dim, kv_bits):
    shape, scale = shape_of(fine_rig, 6, 2, head_dim, rotary_dim, kv_bits=kv_bits), head_dim**-0.5
    check(fine_rig, EDGES, shape, AttentionParams(scale), splits=3)
    check(fine_rig, EDGES, shape, AttentionParams(scale, window=100))
    check(fine_rig, DRAFTS, shape, AttentionParams(scale), query_tokens=8)
    check(fine_rig, DRAFTS, shape, AttentionParams(scale, window=61), splits=3, query_tokens=8)


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(2, 2, 0), (8, 2, 3), (7, 1, 0), (20, 1, 64)])
def test_rows_in_several_tiles(fine_rig, heads, kv_heads, window):
    shape, params = shape_of(fine_rig, heads, kv_heads, 64), AttentionParams(0.125, window)
    check(fine_rig, DRAFTS, shape, params, splits=5, query_tokens=8)
    check(fine_rig, EDGES[:5], shape, params, splits=2)


@pytest.mark.parametrize(("head_dim", "splits", "window"), [(128, 1, 0), (512, 3, 0), (64, 2, 100)])
def test_items_cut_into_pieces(fine_rig, head_dim, splits, window):
    shape, params = shape_of(fine_rig, 8, 2, head_dim), AttentionParams(head_dim**-0.5, window)
    check(fine_rig, EDGES, shape, params, splits=splits, pieces=2)
    check(fine_rig, DRAFTS, shape, params, splits=splits, pieces=2, query_tokens=8)


def test_sixteen_tokens_a_row(untyped_rig):
    sequences = [(16, 16, 9), (55, 16, 1), (113, 16, 15)]
    check(untyped_rig, sequences, shape_of(untyped_rig, 8, 2, 128), AttentionParams(0.09), splits=2, query_tokens=16)


@pytest.mark.parametrize(("head_dim", "kv_bits", "window"), [(128, 16, 0), (64, 8, 20)])
def test_bidirectional_rows(fine_rig, head_dim, kv_bits, window):
    shape = shape_of(fine_rig, 8, 2, head_dim, kv_bits=kv_bits, bidirectional=True)
    check(
        fine_rig, [*DRAFTS, (55, 16, 1), (113, 16, 15)], shape, AttentionParams(0.1, window), splits=3, query_tokens=16
    )


@pytest.mark.parametrize(("head_dim", "kv_bits"), [(128, 16), (64, 4)])
def test_writing_the_cache_alone(fine_rig, head_dim, kv_bits):
    shape = shape_of(fine_rig, 4, 2, head_dim, kv_bits=kv_bits, layout=QkvLayout.Q)
    params = AttentionParams(0.1, norms=head_norms(fine_rig, head_dim) if kv_bits == 16 else None)
    check(fine_rig, DRAFTS, shape, params, splits=3, query_tokens=8, write_alone=True)


# Each gives a shape's sizes and layout, and the parameters besides the scale.
FEATURES = {
    "no RoPE, weightless norms, gates": lambda rig: ((128, 0), QkvLayout.QKV_GATES, {"norms": HeadNorms(1e-5)}),
    "sinks": lambda rig: ((64, 64), QkvLayout.QKV, {"sinks": rig.normal(4, std=3), "window": 128}),
    "padded, with norms and gates": lambda rig: ((80, 32), QkvLayout.GATED_QKV, {"norms": head_norms(rig, 80)}),
    "centred norms, gates": lambda rig: ((256, 64), QkvLayout.GATED_QKV, {"norms": head_norms(rig, 256, centred=True)}),
    "keys as values": lambda rig: ((512, 512), QkvLayout.QK, {"norms": head_norms(rig, 512, values=True)}),
    "another layer's cache": lambda rig: ((256, 64), QkvLayout.Q, {"norms": head_norms(rig, 256), "window": 70}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features_of_layers(fine_rig, feature):
    sizes, layout, params = FEATURES[feature](fine_rig)
    shape, params = shape_of(fine_rig, 4, 2, *sizes, layout=layout), AttentionParams(sizes[0] ** -0.5, **params)
    check(fine_rig, EDGES, shape, params, splits=3)
    check(fine_rig, DRAFTS, shape, params, query_tokens=8)


def test_queries_that_grow_with_the_position(fine_rig):
    shape = shape_of(fine_rig, 4, 2, 64, query_growth=0.1, query_growth_period=16)
    check(fine_rig, EDGES, shape, AttentionParams(0.125), splits=3)
    check(fine_rig, DRAFTS, shape, AttentionParams(0.125), query_tokens=8)


def test_wide_gated_heads_in_bfloat16(untyped_rig):
    shape = shape_of(untyped_rig, 4, 1, 256, 64, layout=QkvLayout.GATED_QKV)
    check(untyped_rig, EDGES, shape, AttentionParams(1 / 16, sinks=untyped_rig.normal(4)), splits=2)


@pytest.mark.parametrize(("heads", "head_dim"), [(24, 64), (24, 96), (24, 256), (8, 512)])
def test_more_prefill_jobs_than_multiprocessors(fine_rig, heads, head_dim):
    shape = shape_of(fine_rig, heads, 4, head_dim, 64 if head_dim == 256 else None)
    check(fine_rig, [(1060, 1), (900, 1)], shape, AttentionParams(head_dim**-0.5))


def test_blocks_beyond_two_to_the_32_bytes(untyped_rig):
    skipped = 2**32 // (2 * BLOCK_TOKENS * 128 * 2) + 5
    check(untyped_rig, EDGES[3:5], shape_of(untyped_rig, 2, 1, 128), AttentionParams(0.1), skipped_blocks=skipped)


@pytest.mark.parametrize(("heads", "layout"), [(40, QkvLayout.QKV), (4, QkvLayout.INTERLEAVED)])
def test_norms_over_whole_projections(rig, heads, layout):
    shape = shape_of(rig, heads, 2, 128, layout=layout)
    qkv = rig.normal(5, shape.qkv_width, std=3)
    norms = ProjectionNorms(1e-6, rig.normal(heads * 128), rig.normal(256), q_width=heads * 256, k_width=768)

    def run(side):
        ops = side.device.attention_ops(shape, side.arena, max_rows=1)
        rows, squares = side.put(qkv), side.nans(5, 2, dtype=np.float32)
        ops.sum_squares(rows, out=squares)
        ops.normalize_projections(rows, squares, side.put(norms))
        return side.get(rows)

    rig.assert_close(*rig.both(run), slack=0.01)


@pytest.mark.parametrize(
    ("kind", "last", "tolerance"), [("plain", 131071, 1e-6), ("dynamic", 300, 1e-4), ("long", 131071, 1e-6)]
)
def test_rotary(untyped_rig, kind, last, tolerance):
    """Dynamic frequencies differ in their last bit, which the position multiplies."""
    frequencies = (1e4 ** -np.linspace(0, 1, 64, endpoint=False)).astype(np.float32)
    tokens = np.int32([(0, 0, 1), (0, 99, 100), (0, 100, 101), (0, 5, 250), (0, last, last + 1)])

    def run(side):
        long = side.put_exact(frequencies / np.arange(1, 65, dtype=np.float32)) if kind == "long" else None
        rope = Rope(side.put_exact(frequencies), 1.2, 2.0 if kind == "dynamic" else 0.0, 100, long)
        ops = side.device.attention_ops(shape_of(untyped_rig, 1, 1, 128), side.arena, max_rows=1)
        out = side.nans(5, 64, 2, dtype=np.float32)
        ops.rotary(StepPlan(side.put(tokens), None, None, None, None), rope, out=out)
        return side.get(out)

    np.testing.assert_allclose(*untyped_rig.both(run), rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("sizes", "tokens", "named"),
    [
        ((100,), 1, "head_dim"),
        ((576,), 1, "head_dim"),
        ((80, 20), 1, "partial_rotary_factor"),
        ((64,), 17, "17 tokens"),
    ],
)
def test_shapes_without_kernels_are_refused_by_name(untyped_rig, sizes, tokens, named):
    side = untyped_rig.gpu
    with pytest.raises(ValueError, match=named):
        side.device.attention_ops(shape_of(untyped_rig, 1, 1, *sizes), side.arena, max_rows=1, max_query_tokens=tokens)
