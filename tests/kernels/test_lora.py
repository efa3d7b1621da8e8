"""LoRA's addend on each path of a projection, and the ops of pooling."""

import numpy as np
import pytest

from tests.kernels.paged import NanCache, plan_steps
from tmcy.backend.latent_attention import LatentParams, LatentShape
from tmcy.backend.layouts import PADDING, ROW
from tmcy.backend.lora import RANK_UNIT, WINDOW_ROWS, LoraMatrices, LoraShapes
from tmcy.backend.model_ops import Activation, AddResidual, Gate, Linear, Norm, Store
from tmcy.backend.pooling import PoolRun

pytestmark = pytest.mark.gpu

SLOTS = 300
STEPS = {  # the tokens of each row
    "one token": [1],
    "decoding": [1] * 37,
    "mixed": [1, 16, 17, 1, 90, 3, 1],
    "past our own GEMM": [1] * 290,
    "one split": [1, 400, 1, 1, 277],
}


def linear(rig, outputs, depth):
    return Linear(rig.normal(outputs, depth, std=depth**-0.5), rig.normal(outputs))


def matrices(rig, outputs, depth, ranks, width):
    windows = -(-outputs // WINDOW_ROWS)
    return LoraMatrices(
        a=rig.normal(ranks, depth, std=depth**-0.5),
        scales=rig.rng.uniform(0.5, 1, ranks // RANK_UNIT),
        b=rig.normal(windows * WINDOW_ROWS, width, std=width**-0.5),
        starts=np.sort(rig.rng.integers(0, (ranks - width) // RANK_UNIT + 1, windows)).astype(np.int32) * RANK_UNIT,
    )


def adapters_for(rig, shapes):
    """Three, of which the last leaves the first projection alone."""
    sizes = [(16, 16), (48, 16), (512, 272)]
    adapters = [{site: matrices(rig, *shape, *size) for site, shape in enumerate(shapes)} for size in sizes]
    del adapters[2][0]
    return adapters


def open_lora(side, adapters, shapes):
    """Slot i has adapter i % 4, or none if that is 3."""
    limits = LoraShapes(side.model_dtype, len(shapes), max(outputs for outputs, _ in shapes), 512, 700, SLOTS)
    lora = side.device.lora_ops(limits, side.arena)

    def put(each):
        scales = side.put_exact(each.scales.astype(np.float32))
        return LoraMatrices(side.put(each.a), scales, side.put(each.b), side.put(each.starts))

    handles = [lora.describe({site: put(each) for site, each in adapter.items()}, side.arena) for adapter in adapters]
    side.device.copy(np.resize([*(handle.ptr for handle in handles), 0], SLOTS), out=lora.slot_adapters)
    return lora, handles


def begin_step(side, lora, counts, padding=None):
    """The rows, one of padding and an empty one. Returns the number of tokens."""
    rows = np.zeros(len(counts) + 2, ROW)
    rows["slot"][:-1], rows["count"][:-1] = [*range(len(counts)), PADDING], [*counts, padding or len(counts) // 2 % 5]
    rows["token"][:-1] = np.cumsum([0, *counts])
    lora.group_tokens(side.put(rows.view(np.int32).reshape(len(rows), -1)))
    side.get(lora.slot_adapters)  # like `embed`, it waits for all earlier work
    return int(rows["count"].sum())


@pytest.mark.parametrize(("outputs", "depth", "float32"), [(64, 64, False), (200, 576, True), (1344, 4160, False)])
def test_each_token_gets_its_own_adapter(rig, outputs, depth, float32):
    shapes = [(outputs, depth)] * 2
    x, weights, adapters = rig.normal(700, depth), linear(rig, outputs, depth), adapters_for(rig, shapes)

    def run(side):
        ops, inputs, w, results = side.model_ops(*shapes, max_tokens=700), side.put(x), side.put(weights), []
        lora, _handles = open_lora(side, adapters, shapes)
        for counts in STEPS.values():
            tokens = begin_step(side, lora, counts)
            for site in range(2):
                out = side.nans(tokens + 1, outputs, dtype=np.float32 if float32 else None)
                ops.project(inputs[:tokens], w, Store(out[:-1]), lora.addend(site))
                results.append(side.get(out))
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got[:-1], want[:-1], slack=8)
        assert np.isnan(got[-1]).all(), "wrote past the last token"


@pytest.mark.parametrize(("scale", "post_norm"), [(1.0, False), (0.5, False), (1.0, True)])
def test_addends_pass_through_residual_norm_and_gate(rig, scale, post_norm):
    hidden, width = 576, 192
    shapes = [(hidden, 1024), (2 * width, hidden), (hidden, width)]
    context, residual = rig.normal(700, 1024), rig.normal(700, hidden, std=10)
    weights, adapters = [linear(rig, *shape) for shape in shapes], adapters_for(rig, shapes)
    norm = Norm(rig.normal(hidden, mean=1, std=0.2), 1e-5)

    def run(side):
        ops = side.model_ops(*shapes, hidden=hidden, max_tokens=700)
        (output, gate_up, down), gamma, results = map(side.put, weights), side.put(norm), []
        lora, _handles = open_lora(side, adapters, shapes)
        for counts in STEPS.values():
            tokens = begin_step(side, lora, counts)
            x, y, memory = side.put(residual[:tokens]), side.nans(tokens, hidden), side.nans(tokens, 2 * width)
            joining = AddResidual(x, gamma, gamma if post_norm else None, scale)
            normed = ops.project(side.put(context[:tokens]), output, joining, lora.addend(0))
            gated = ops.project(normed, gate_up, Gate(Activation.SILU, memory), lora.addend(1))
            ops.project(gated, down, Store(y), lora.addend(2))
            results.append([side.get(x), side.get(y)])
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got[0], want[0], slack=12)
        rig.assert_close(got[1], want[1], slack=32)


@pytest.mark.parametrize(("heads", "key_dim", "value_dim"), [(5, 192, 256), (40, 64, 64)])
def test_latent_attention_with_a_changed_up_projection(rig, heads, key_dim, value_dim):
    shape, counts = LatentShape(rig.dtype, heads, 512, 64, key_dim, value_dim), [17, 1, 70, 3, 16, 40, 2]
    outputs, tokens = heads * (key_dim + value_dim), sum(counts)
    (plan,), blocks = plan_steps(rig, [[count] for count in counts], splits=1, query_tokens=1)
    up = rig.normal(outputs, 512, std=512**-0.5)
    params = LatentParams(0.5 * (key_dim + 64) ** -0.5, rig.normal(512, mean=1, std=0.2), 1e-6, up)
    adapters = [{0: matrices(rig, outputs, 512, ranks, ranks)} for ranks in (16, 256)] + [{}]
    queries, latents = rig.normal(tokens + 1, heads * (key_dim + 64)), rig.normal(tokens + 1, shape.cell_dim)

    def run(side):
        ops, cache = side.device.attention_ops(shape, side.arena, max_rows=64), NanCache(side, shape, blocks)
        lora, _handles = open_lora(side, adapters, [(outputs, 512)])
        begin_step(side, lora, counts, padding=1)
        scratch, out = (side.nans(tokens + 1, heads * width) for width in (shape.cell_dim, value_dim))
        rotary = side.put_exact(np.tile(np.float32([0.6, 0.8]), (tokens + 1, 32, 1)))
        inputs = side.put(queries), side.put(latents), side.put(params), rotary, cache.blocks, side.put(plan)
        ops.attend(*inputs, scratch=scratch, out=out, addend=lora.addend(0))
        return side.get(out)[:-1]

    rig.assert_close(*rig.both(run), slack=12)


@pytest.mark.parametrize(("hidden", "width", "centred"), [(64, 64, False), (576, 101, True), (2112, 2112, False)])
def test_pooling_and_scoring(rig, hidden, width, centred):
    """Forty sequences: some of one token, some cut in two, the last of them whole and cut, and one that overflowed."""
    stream, head = rig.normal(700, hidden, std=5), linear(rig, 5, width)
    norm, stream[699, -1] = Norm(rig.normal(hidden, mean=1, std=0.2), 1e-5, centred), np.nan
    spans = [(7 * i, 1 + i % 3 * i, i % 3 * i // 2) for i in range(37)] + [(40, 600, 0), (40, 600, 333), (699, 1, 0)]

    def run(side):
        ops, x, gamma, w = side.device.pooling_ops(side.model_dtype), *map(side.put, (stream, norm, head))
        means, scores = side.nans(len(spans), width, dtype=np.float32), side.nans(2, 5, dtype=np.float32)
        overflowed, early, late = side.put(np.zeros(len(spans), np.int32)), [], []
        for slot, (first, total, cut) in enumerate(spans):
            early += [PoolRun(slot, first, cut, 0, total, slot < 20, means[slot])] * bool(cut)
            late.append(PoolRun(slot, first + cut, total - cut, cut, total, slot < 20, means[slot]))
        for runs in early, late:
            ops.pool(x, gamma, runs, overflowed=overflowed)
        for relu in False, True:
            ops.score(means[37], w, relu=relu, out=scores[int(relu)])
        return side.get(means)[:-1], side.get(scores), side.get(overflowed)

    (means, scores, overflowed), (expected_means, expected_scores, _) = rig.both(run)
    np.testing.assert_allclose(means, expected_means, rtol=1e-5, atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-5, atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(means[-1], means[-2])
    np.testing.assert_array_equal(overflowed, np.arange(len(spans)) == 39)
