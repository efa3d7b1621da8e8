"""Decoding with shared prefixes, against the reference backend, which reads each sequence's blocks itself."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.paged import NanCache
from tests.kernels.test_attention import FEATURES, shape_of
from tmcy.backend.attention import AttentionParams, QkvLayout
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, SharedPrefixes, StepPlan

pytestmark = pytest.mark.gpu

TRUNK, BRANCH = 7, 2
"""All sequences but the last begin with the same TRUNK blocks, and the first three with BRANCH more."""

SHARES = [(0, 5), (5, 6), (6, TRUNK)]


def plans(rig, count, query_tokens, tile_members, splits):
    """A step that fills the cache, and one in which every sequence decodes. Also the blocks that they use."""
    shared = [TRUNK + BRANCH * (number < 3) for number in range(count - 1)] + [0]
    own = [(0, 1, 15, 62, 63, 64, 130)[number % 7] for number in range(count)]
    fresh = iter(rig.rng.permutation(TRUNK + BRANCH + 3 * count).tolist())
    stem = [next(fresh) for _ in range(TRUNK + BRANCH)]
    tables, fill, decode, prefixes, filled, token, record = [], [], [], [], 0, 0, 0
    for number, (blocks, tail) in enumerate(zip(shared, own, strict=True)):
        table, position, tokens = len(tables), blocks * BLOCK_TOKENS + tail, query_tokens - number % query_tokens
        tables += stem[:blocks] + [next(fresh) for _ in range(3)]
        for start in range(blocks * BLOCK_TOKENS if number else 0, position, PREFILL_TILE):
            fill.append((filled, start, table, min(PREFILL_TILE, position - start)))
            filled += fill[-1][-1]
        shares = len(SHARES) + (blocks > TRUNK) if blocks else 0
        decode += [(token, position, table, split, splits, tokens) for split in range(splits)]
        prefixes += [(blocks, record, shares)] * splits
        token, record = token + tokens, record + shares * tokens
    runs = [(count - 1, *blocks, share) for share, blocks in enumerate(SHARES)] + [(3, TRUNK, TRUNK + BRANCH, 3)]
    work = [
        (first, min(tile_members, members - first), 0, *rest)
        for members, *rest in runs
        for first in range(0, members, tile_members)
    ]
    work.sort(key=lambda item: item[3] - item[4])
    fill.sort(key=lambda item: -item[1] - item[3])
    sharing = SharedPrefixes(
        np.int32([*work, (0,) * 6]), np.int32(range(0, count * splits, splits)), np.int32([*prefixes, (0, 0, 0)])
    )
    first = StepPlan(None, np.empty((0, 6), np.int32), np.int32(fill), np.int32(tables), None)
    second = replace(first, decode_work=np.int32([*decode, (0,) * 6]), prefill_work=np.empty((0, 4), np.int32))
    second = replace(second, max_query_tokens=query_tokens, shared=sharing)
    return [(first, filled), (second, token)], TRUNK + BRANCH + 3 * count


def check(rig, shape, params, *, count=9, query_tokens=1, splits=1):
    shapes = [shape] if shape.writes_cache else [replace(shape, layout=QkvLayout.QKV), shape]

    def layers(side):
        return [side.device.attention_ops(s, side.arena, max_rows=256, max_query_tokens=query_tokens) for s in shapes]

    tile_members = layers(rig.gpu)[-1].split_policy.sharing.tile_tokens // query_tokens
    (steps, blocks), inputs = plans(rig, count, query_tokens, tile_members, splits), []
    for plan, tokens in steps:
        angles = rig.rng.uniform(0, 7, (tokens, shape.rotary_dim // 2))
        angles = np.pi / 2 * angles.round() if shape.kv_bits < 16 else angles
        rotary = np.stack([np.cos(angles), np.sin(angles)], -1).round(9).astype(np.float32)
        inputs.append((plan, rotary, [rig.normal(tokens, each.qkv_width) for each in shapes]))

    def run(side):
        cache, own_layers, own_params = NanCache(side, shape, blocks), layers(side), side.put(params)
        for plan, rotary, qkvs in inputs:
            plan, rotary = side.put(plan), side.put_exact(rotary) if shape.rotary_dim else None
            for ops, qkv in zip(own_layers, qkvs, strict=True):
                out = side.nans(len(qkv), shape.heads * shape.head_dim)
                ops.attend(side.put(qkv), own_params, rotary, cache.blocks, plan, out=out)
        cache.assert_gaps_untouched()
        return side.get(out)

    rig.assert_close(*rig.both(run), slack=4)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "count"), [(8, 2, 128, 41), (14, 2, 64, 20), (2, 2, 64, 9)])
def test_tiles_of_every_fullness(untyped_rig, heads, kv_heads, head_dim, count):
    shape = shape_of(untyped_rig, heads, kv_heads, head_dim)
    check(untyped_rig, shape, AttentionParams(head_dim**-0.5), count=count)
    check(untyped_rig, shape, AttentionParams(head_dim**-0.5), count=count, splits=3, query_tokens=4)


@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "kv_bits"), [(96, 96, 16), (128, 96, 8), (256, 64, 4), (512, 512, 16)]
)
def test_head_sizes_and_caches(fine_rig, head_dim, rotary_dim, kv_bits):
    shape = shape_of(fine_rig, 6, 2, head_dim, rotary_dim, kv_bits=kv_bits)
    check(fine_rig, shape, AttentionParams(head_dim**-0.5), splits=2)


@pytest.mark.parametrize("feature", FEATURES)
def test_features_of_layers(fine_rig, feature):
    sizes, layout, params = FEATURES[feature](fine_rig)
    params = AttentionParams(sizes[0] ** -0.5, **params | {"window": 0})
    check(fine_rig, shape_of(fine_rig, 4, 2, *sizes, layout=layout), params)


def test_growing_queries_and_a_layer_with_a_window(fine_rig):
    shape = shape_of(fine_rig, 4, 2, 64, query_growth=0.1, query_growth_period=16)
    check(fine_rig, shape, AttentionParams(0.125), query_tokens=8)
    check(fine_rig, shape, AttentionParams(0.125, window=100), query_tokens=8)


def test_more_items_than_a_wave(untyped_rig):
    check(untyped_rig, shape_of(untyped_rig, 128, 64, 64), AttentionParams(0.125), count=5)
