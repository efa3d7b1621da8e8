"""LoRA's addend on each path of a projection, and the ops of pooling."""

import numpy as np
import pytest

from tmcy.backend.layouts import PADDING, ROW
from tmcy.backend.lora import RANK_UNIT, WINDOW_ROWS, LoraMatrices, LoraShapes
from tmcy.backend.model_ops import Activation, AddResidual, Gate, Linear, Norm, Store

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


def begin_step(side, lora, counts):
    """The rows, one of padding and an empty one. Returns the number of tokens."""
    rows = np.zeros(len(counts) + 2, ROW)
    rows["slot"][:-1], rows["count"][:-1] = [*range(len(counts)), PADDING], [*counts, len(counts) // 2 % 5]
    rows["token"][:-1] = np.cumsum([0, *counts])
    lora.group_tokens(side.put(rows.view(np.int32).reshape(len(rows), -1)))
    side.get(lora.slot_adapters)  # like `embed`, it waits for all earlier work
    return int(rows["count"].sum())


@pytest.mark.parametrize(("outputs", "depth", "float32"), [(64, 64, False), (200, 576, True), (1344, 4160, False)])
def test_each_token_gets_its_own_adapter(rig, outputs, depth, float32):
    shapes = [(outputs, depth)] * 2
    x, weights, adapters = rig.normal(700, depth), linear(rig, outputs, depth), adapters_for(rig, shapes)

    def run(side):
        ops, inputs, w, results = side.model_ops(max_tokens=700), side.put(x), side.put(weights), []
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


@pytest.mark.parametrize(("count", "hidden", "width"), [(1, 64, 64), (37, 576, 101), (256, 2112, 2112)])
def test_pooling_and_scoring(rig, count, hidden, width):
    states, head = rig.normal(2 * count, hidden), linear(rig, 5, width)

    def run(side):
        ops, x, w = side.device.pooling_ops(side.model_dtype), side.put(states), side.put(head)
        mean, unit, scores, clipped = (side.nans(size, dtype=np.float32) for size in (width, width, 5, 5))
        for out in mean, unit:
            ops.pool(x[:count], 0.5 / count, add=False, normalize=False, out=out)
            ops.pool(x[count:], 0.5 / count, add=True, normalize=out is unit, out=out)
        ops.score(mean, w, relu=False, out=scores)
        ops.score(mean, w, relu=True, out=clipped)
        return np.concatenate([side.get(array) for array in (mean, unit, scores, clipped)])

    np.testing.assert_allclose(*rig.both(run), rtol=1e-5, atol=1e-5, equal_nan=False)
