import numpy as np
import pytest

from tmcy.backend.interface import Attention, Norm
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
            decode += [(token, position, table, split, splits) for split in range(splits)]
        else:
            prefill += [
                (token + i, position + i, table, min(PREFILL_TILE, count - i)) for i in range(0, count, PREFILL_TILE)
            ]
        token += count
    prefill.sort(key=lambda item: -item[1] - item[3])
    return np.array([*decode, (0,) * 5], np.int32), np.array([*prefill, (0,) * 4], np.int32)


def check(rig, sequences, attention, *, heads, kv_heads, head_dim, splits=1, skipped_blocks=0, kv_bits=16):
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
        ops = side.model_ops(heads=heads, kv_heads=kv_heads, head_dim=head_dim, kv_bits=kv_bits)
        layer = side.put(attention)
        skipped = skipped_blocks if side is rig.gpu else 0
        cache = side.arena.empty((skipped + len(blocks), kv_heads, 2, side.page_size), side.dtype)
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
    check(rig, EDGES, Attention(head_dim**-0.5), heads=heads, kv_heads=kv_heads, head_dim=head_dim)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("splits", [2, 11])
def test_split_decode_with_shares_that_may_be_empty(rig, splits, head_dim):
    check(rig, EDGES, Attention(0.1), heads=14, kv_heads=2, head_dim=head_dim, splits=splits)


@pytest.mark.parametrize(("window", "head_dim"), [(1, 64), (64, 128), (100, 64), (300, 128)])
def test_sliding_window(rig, window, head_dim):
    check(rig, EDGES, Attention(0.1, window), heads=2, kv_heads=1, head_dim=head_dim, splits=2)


@pytest.mark.parametrize(("head_dim", "interleaved"), [(128, False), (64, True)])
def test_head_norms_and_head_order(rig, head_dim, interleaved):
    q_norm, k_norm = (Norm(rig.normal(head_dim, mean=1, std=0.2), 1e-6) for _ in range(2))
    attention = Attention(head_dim**-0.5, 0, q_norm, k_norm, interleaved)
    check(rig, EDGES, attention, heads=6, kv_heads=2, head_dim=head_dim)


@pytest.mark.parametrize("kv_bits", [8, 4])
@pytest.mark.parametrize(("head_dim", "window"), [(128, 0), (64, 100)])
def test_quantised_cache(rig, head_dim, window, kv_bits):
    attention = Attention(head_dim**-0.5, window)
    check(rig, EDGES, attention, heads=4, kv_heads=2, head_dim=head_dim, splits=2, kv_bits=kv_bits)


def test_more_prefill_jobs_than_multiprocessors(rig):
    check(rig, [(1100, 1), (900, 1)], Attention(0.125), heads=24, kv_heads=4, head_dim=64)


def test_blocks_beyond_two_to_the_31_elements(untyped_rig):
    skipped = 2**31 // (2 * BLOCK_TOKENS * 128) + 5
    check(untyped_rig, EDGES[3:5], Attention(0.1), heads=2, kv_heads=1, head_dim=128, skipped_blocks=skipped)
