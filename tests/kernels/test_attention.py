import numpy as np
import pytest

from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, QkvLayout, Rope
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, StepPlan

pytestmark = pytest.mark.gpu

# A sequence is the tokens that it gives to each step. Lengths sit on both sides of the edges of
# warps' shares (16), blocks (64) and tiles (128).
EDGES = [(2, 1, 1), (15, 1, 1), (63, 1, 1), (127, 1, 130), (129, 2, 1), (1, 70, 1), (256, 1, 200), (700, 1, 1)]


def plan_step(runs, tables, splits):
    """`runs` is (first position, count) for each sequence. Work lists end with an unused item."""
    decode, prefill, token = [], [], 0
    for (position, count), table in zip(runs, tables, strict=True):
        if count == 1:
            decode += [(token, position, table, split, splits, 1) for split in range(splits)]
        else:
            prefill += [
                (token + i, position + i, table, min(PREFILL_TILE, count - i)) for i in range(0, count, PREFILL_TILE)
            ]
        token += count
    prefill.sort(key=lambda item: -item[1] - item[3])
    return np.array([*decode, (0,) * 6], np.int32), np.array([*prefill, (0,) * 4], np.int32)


def check(
    rig,
    sequences,
    attention,
    *,
    heads,
    kv_heads,
    head_dim,
    splits=1,
    skipped_blocks=0,
    kv_bits=16,
    layout=QkvLayout.QKV,
):
    """Runs the steps on a cache of NaN with shuffled blocks, which the GPU keeps after `skipped_blocks` others."""
    sizes = [-(-sum(counts) // BLOCK_TOKENS) for counts in sequences]
    blocks, tables = rig.rng.permutation(sum(sizes)).astype(np.int32), np.cumsum([0, *sizes[:-1]])
    steps = []
    for step, counts in enumerate(zip(*sequences, strict=True)):
        runs = [(sum(sequence[:step]), sequence[step]) for sequence in sequences]
        angles = rig.rng.uniform(0, 7, (sum(counts) + 1, head_dim // 2))
        if kv_bits < 16:  # quarter turns are exact, so both sides round keys to the same codes
            angles = np.pi / 2 * angles.round()
        qkv = rig.normal(len(angles), (heads + 2 * kv_heads) * head_dim)
        qkv[-1] = np.nan  # a padding token
        steps.append((qkv, np.stack([np.cos(angles), np.sin(angles)], -1).round(9).astype(np.float32), runs))

    def run(side):
        shape = AttentionShape(rig.dtype, heads, kv_heads, head_dim, head_dim, kv_bits, layout)
        ops = side.device.attention_ops(shape, side.arena, max_rows=64)
        layer = side.put(attention)
        skipped = skipped_blocks if side is rig.gpu else 0
        cache = side.arena.empty((skipped + len(blocks), side.device.kv_block_bytes(shape)), np.uint8)
        used = cache[skipped:].view(np.int16)
        side.device.copy(np.full(used.shape, -1, np.int16), out=used)  # NaN in every float type
        outs = []
        for qkv, rotary, runs in steps:
            plan = side.put(StepPlan(None, *plan_step(runs, tables, splits), blocks + np.int32(skipped), None))
            out = side.nans(len(qkv), heads * head_dim)
            ops.attend(side.put(qkv), layer, side.put_exact(rotary), cache, plan, out=out)
            outs.append(side.get(out)[:-1])
        return outs

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=4)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 128), (9, 3, 64), (16, 1, 128), (2, 2, 64)])
def test_prefill_and_decode_in_mixed_steps(rig, heads, kv_heads, head_dim):
    check(rig, EDGES, AttentionParams(head_dim**-0.5), heads=heads, kv_heads=kv_heads, head_dim=head_dim)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("splits", [2, 11])
def test_split_decode_with_shares_that_may_be_empty(rig, splits, head_dim):
    check(rig, EDGES, AttentionParams(0.1), heads=14, kv_heads=2, head_dim=head_dim, splits=splits)


@pytest.mark.parametrize(("window", "head_dim"), [(1, 64), (64, 128), (100, 64), (300, 128)])
def test_sliding_window(rig, window, head_dim):
    check(rig, EDGES, AttentionParams(0.1, window), heads=2, kv_heads=1, head_dim=head_dim, splits=2)


@pytest.mark.parametrize(("head_dim", "layout"), [(128, QkvLayout.QKV), (64, QkvLayout.INTERLEAVED)])
def test_head_norms_and_head_order(rig, head_dim, layout):
    norms = HeadNorms(1e-6, *rig.normal(2, head_dim, mean=1, std=0.2))
    attention = AttentionParams(head_dim**-0.5, 0, norms)
    check(rig, EDGES, attention, heads=6, kv_heads=2, head_dim=head_dim, layout=layout)


@pytest.mark.parametrize("kv_bits", [8, 4])
@pytest.mark.parametrize(("head_dim", "window"), [(128, 0), (64, 100)])
def test_quantised_cache(rig, head_dim, window, kv_bits):
    attention = AttentionParams(head_dim**-0.5, window)
    check(rig, EDGES, attention, heads=4, kv_heads=2, head_dim=head_dim, splits=2, kv_bits=kv_bits)


def test_more_prefill_jobs_than_multiprocessors(rig):
    check(rig, [(1100, 1), (900, 1)], AttentionParams(0.125), heads=24, kv_heads=4, head_dim=64)


def test_blocks_beyond_two_to_the_31_elements(untyped_rig):
    skipped = 2**31 // (2 * BLOCK_TOKENS * 128) + 5
    check(untyped_rig, EDGES[3:5], AttentionParams(0.1), heads=2, kv_heads=1, head_dim=128, skipped_blocks=skipped)


@pytest.mark.parametrize(("dynamic_factor", "last", "tolerance"), [(0.0, 131071, 1e-6), (2.0, 300, 1e-4)])
def test_rotary(untyped_rig, dynamic_factor, last, tolerance):
    """Dynamic frequencies differ in their last bit, which the position multiplies."""
    frequencies = (1e4 ** -np.linspace(0, 1, 64, endpoint=False)).astype(np.float32)

    def run(side):
        out, rope = side.nans(4, 64, 2, dtype=np.float32), Rope(side.put_exact(frequencies), 1.2, dynamic_factor, 100)
        plan = StepPlan(side.put(np.int32([(0, 0, 1), (0, 99, 100), (0, 5, 250), (0, last, last + 1)])), *[None] * 4)
        side.device.attention_ops(AttentionShape(untyped_rig.dtype, 1, 1, 128, 128), side.arena, max_rows=1).rotary(
            plan, rope, out=out
        )
        return side.get(out)

    np.testing.assert_allclose(*untyped_rig.both(run), rtol=0, atol=tolerance, equal_nan=False)
