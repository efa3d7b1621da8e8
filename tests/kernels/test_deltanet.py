"""Gated DeltaNet on the GPU against the reference, which takes one token at a time.

A state's order is the backend's own, so states are checked by the outputs of the steps that resume from them.
"""

from dataclasses import replace

import numpy as np
import pytest

from tmcy.backend.deltanet import DeltaNetMemory, DeltaNetParams, DeltaNetShape
from tmcy.backend.layouts import StepPlan

pytestmark = pytest.mark.gpu

SPARE_TOKENS = 3


def plan_of(rows):
    """A step's plan, and the slots' lengths after it. Tokens and slots are in the rows' order.

    A row is (position, count, its table from the entry of position - 1 on), and with drafts, the tokens that it keeps.
    """
    work, blocks, tokens, lengths, samples, chunks = [], [], [], [], 0, 0
    for slot, (position, count, table, *kept) in enumerate(rows):
        decoding, offset = bool(kept) or count == 1, len(blocks) - max(position - 1, 0) // 64
        work.append([len(tokens), position + 9 * decoding, offset, count, 0, samples if decoding else -1])
        blocks, samples = blocks + table, samples + count * decoding
        tokens += [(slot, position + index, 0) for index in range(count)]
        lengths.append(position + 1 + sum(kept))
    work = np.int32([*sorted(work, key=lambda item: item[5] >= 0), (0, 0, 0, 0, 0, 0)])
    for item in work:
        item[4] = chunks
        chunks += -(-(item[1] % 64 + item[3]) // 64) if item[5] < 0 else 0
    decoding, prefilling = (np.zeros((n, 1), np.int32) for n in (1, sum(work[:, 5] < 0) + 1))
    most = max(work[work[:, 5] >= 0, 3].max(), 1)
    return StepPlan(np.int32(tokens), decoding, prefilling, np.int32(blocks), None, int(most), work), np.int32(lengths)


def check(rig, steps, *, key_heads=2, group=2, interleaved=False, key_mean=0.0, blocks=12):
    """Heads range from one that hardly forgets to one that forgets at once. All spare memory holds NaN."""
    shape = DeltaNetShape(rig.dtype, key_heads, group, 128, 128, 4, interleaved)
    heads, width = shape.value_heads, shape.projected_width
    conv = rig.normal(shape.channels, 1, 4, mean=key_mean, std=0.5)
    vectors = np.linspace(-7, 3, heads, dtype=np.float32), rig.normal(heads), rig.normal(128, mean=1, std=0.2)
    plans = [plan_of(rows) for rows in steps]
    inputs = [
        rig.normal(len(plan.tokens) + SPARE_TOKENS, width + 2 * heads + -2 * heads % 8, mean=key_mean)
        for plan, _ in plans
    ]
    for projected in inputs:
        projected[-SPARE_TOKENS:] = np.nan

    def run(side):
        first_array = len(side.arena.arrays) if side is rig.gpu else 0
        ops = side.device.deltanet_ops(shape, side.arena, max_tokens=max(map(len, inputs)))
        for scratch in side.arena.arrays[first_array:] if side is rig.gpu else ():
            scratch.data.memset(0xFF, scratch.nbytes)
        states = side.put_exact(np.full((blocks, ops.state_bytes + 32), 0xFF, np.uint8))[:, 16:-16]
        memory = DeltaNetMemory(states, side.put_exact(np.full((64, ops.journal_bytes), 0xFF, np.uint8)))
        params = DeltaNetParams(side.put(conv), *map(side.put_exact, vectors), 1e-3)
        arrays = [
            (side.put(x), side.put(plan), side.put(lengths), side.nans(len(x), heads * 128))
            for x, (plan, lengths) in zip(inputs, plans, strict=True)
        ]
        results = []
        for projected, plan, lengths, out in arrays:
            ops.mix(projected, projected[:, width : width + 2 * heads], params, memory, plan, out=out)
            if plan.max_query_tokens > 1:
                ops.commit(params, memory, plan, lengths)
            results.append(side.get(out).reshape(-1, heads, 128))
        return results

    for step, (got, want) in enumerate(zip(*rig.both(run), strict=True)):
        assert np.isnan(got[-SPARE_TOKENS:]).all()
        got, want = got[:-SPARE_TOKENS], want[:-SPARE_TOKENS]
        errors = np.linalg.norm(got - want, axis=2) / np.linalg.norm(want, axis=2) / rig.eps  # [tokens, heads]
        print(f"step {step}: roundings by head: mean {errors.mean(0).round(1)}, most {errors.max(0).round(1)}")
        assert (errors < 16).all(), f"step {step}, (token, head): {np.argwhere(~(errors < 16))[:12].tolist()}"
        assert (errors.mean(axis=0) < 3).all()


def test_decoding_from_nothing_and_across_a_block_boundary(rig):
    steps = [[(position, 1, [0] if position < 64 else [0, 1] if position == 64 else [1])] for position in range(67)]
    check(rig, [*steps, [(64, 1, [0, 2]), (67, 1, [1])]])


@pytest.mark.parametrize("count", [2, 3, 17, 63, 64, 65, 128, 200])
def test_a_prompt_and_then_a_token(rig, count):
    table = [-1] * ((count - 1) // 64) + [3]
    check(rig, [[(0, count, table)], [(count, 1, [3] if count % 64 else [3, 4])]])


@pytest.mark.parametrize(("group", "interleaved"), [(1, False), (2, True), (3, False), (3, True), (4, False)])
def test_mixed_steps_resume_inside_blocks_and_from_snapshots(rig, group, interleaved):
    steps = [
        [(0, 1, [0]), (0, 63, [1]), (0, 300, [-1, 2, -1, -1, 3]), (0, 62, [4])],
        [(1, 2, [0]), (63, 2, [1, 5]), (300, 1, [3]), (62, 131, [4, -1, 6, 7]), (128, 64, [2, 8])],
        [(3, 1, [0]), (64, 5, [1, 9]), (65, 9, [5]), (64, 1, [4, 10]), (192, 2, [6, 11]), (193, 1, [7])],
        [(69, 1, [9]), (74, 1, [5]), (65, 1, [10]), (194, 1, [11]), (128, 1, [2, 1]), (192, 3, [8, 4])],
    ]
    check(rig, steps, key_heads=3, group=group, interleaved=interleaved)


@pytest.mark.parametrize(("group", "interleaved"), [(1, False), (3, True)])
def test_a_state_takes_in_only_the_tokens_that_are_kept(rig, group, interleaved):
    """Drafts end before a block's end, at it and past it. A failed sample keeps none, and its token still counts."""
    steps = [
        [(0, 60, [0]), (0, 62, [1]), (0, 1, [2]), (0, 64, [3]), (0, 55, [4])],
        [(60, 8, [0, 5], 3), (62, 4, [1, 6], 2), (1, 2, [2], 2), (64, 3, [3, 7], 0), (55, 16, [4, 8], 16)],
        [(63, 5, [0, 5], 4), (0, 9, [9]), (64, 1, [1, 6]), (3, 15, [2], 1), (65, 7, [7], 7), (71, 2, [8])],
        [(67, 1, [5]), (65, 1, [6]), (4, 1, [2]), (72, 1, [7]), (64, 1, [0, 10]), (64, 3, [4, 11]), (64, 1, [3, 9])],
    ]
    check(rig, steps, key_heads=3, group=group, interleaved=interleaved)


@pytest.mark.parametrize("decoded", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("batch", ["small", "large"])
def test_every_reader_applies_the_updates_that_decoding_deferred(rig, decoded, batch, monkeypatch):
    """A prompt and drafts continue in place. A token and a prompt start from a snapshot."""
    if batch == "large":  # more sequences than run at once, whose states are written at another time
        monkeypatch.setattr("tmcy.backend.gpu.deltanet.DECODE_BLOCKS_PER_SM", 0)
    starts = [9, 20, 64 - decoded]
    steps = [
        [(0, start, [block]) for block, start in enumerate(starts)],
        *([(start + i, 1, [block]) for block, start in enumerate(starts)] for i in range(decoded)),
        [(9 + decoded, 30, [0]), (20 + decoded, 4, [1], 2), (64, 1, [2, 3]), (64, 7, [2, 4])],
        [(39 + decoded, 1, [0]), (22 + decoded, 1, [1]), (65, 1, [3]), (71, 1, [4])],
    ]
    check(rig, steps)


def test_a_long_prompt_of_nearly_parallel_keys(rig):
    """Repeated tokens give such keys, for which the triangular system is at its worst."""
    check(rig, [[(0, 1000, [-1] * 15 + [0])], [(1000, 1, [0])]], key_mean=1.0)


@pytest.mark.parametrize(("field", "named"), [("key_dim", "linear_key_head_dim"), ("taps", "linear_conv_kernel_dim")])
def test_other_sizes_are_refused_by_name(untyped_rig, field, named):
    shape = replace(DeltaNetShape(untyped_rig.dtype, 1, 1, 128, 128, 4), **{field: 64})
    with pytest.raises(ValueError, match=f"{named} is 64"):
        untyped_rig.gpu.device.deltanet_ops(shape, untyped_rig.gpu.arena, max_tokens=1)
