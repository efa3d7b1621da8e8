"""Each op gives a token the same bits in every step, and they are the reference's within rounding."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.paged import NanCache, plan_steps
from tests.kernels.test_attention import head_norms, shape_of
from tests.kernels.test_experts import HIDDEN, routed_inputs
from tests.kernels.test_products import linear, norm
from tmcy.backend.attention import AttentionParams, QkvLayout
from tmcy.backend.layouts import StepPlan
from tmcy.backend.model_ops import (
    Activation,
    AddResidual,
    ExpertWeights,
    Gate,
    Linear,
    MixtureShape,
    Norm,
    Normed,
    Routing,
    Store,
)
from tmcy.backend.quantized import Fp4, Fp8, Int4

FORMATS = {
    "bf16": (None, "bf16"),
    "fp16": (None, "fp16"),
    "int4": (Int4(128), "fp16"),
    "fp8": (Fp8(128), "bf16"),
    "fp4": (Fp4(32), "bf16"),
}


def differences(got, want, label):
    """A line about the rows that differ, if any do."""
    rows = np.flatnonzero((got != want).any(axis=1))
    if not len(rows):
        return []
    return [f"{label}: {(got != want).mean():.2%} by up to {np.abs(got - want).max():.2g}, in rows {rows[:12]}"]


def put_linear(side, values, format):
    weight = side.put(values)
    if format:
        plain, weight = weight, side.device.quantized(format, values.shape, side.model_dtype, side.arena)
        side.device.pack(plain, out=weight)
    return Linear(weight)


def check_batches(rig, prepare, counts, slacks):
    """`prepare(side)` gives a function that runs the last so many tokens, and returns arrays with a row for each."""
    run, reference = rig.both(prepare)
    whole = run(max(counts))
    found = [
        line
        for tokens in counts
        for index, (got, want) in enumerate(zip(run(tokens), whole, strict=True))
        for line in differences(got, want[-tokens:], f"array {index} of {tokens} tokens")
    ]
    assert not found, "\n".join(found)
    for got, want, slack in zip(whole, reference(max(counts)), slacks, strict=True):
        rig.assert_close(got, want, slack=slack)


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_their_epilogues(make_rig, name):
    """The first product has several segments and a ragged end. Its largest batch has more than one band of tiles."""
    format, dtype = FORMATS[name]
    rig, hidden, depth, width = make_rig(dtype), 1088, 2112, 192
    counts = (1, 9, 17, 33, 65, 97, 129, 193, 257, 600, 2700) if rig.gpu.device.kind == "cuda" else (1, 9, 70)
    context, residual = rig.normal(max(counts), depth), rig.normal(max(counts), hidden, std=5)
    sizes = [(hidden, depth), (2 * width, hidden), (64, width)]
    matrices = [rig.normal(*size, std=size[1] ** -0.5) for size in sizes]
    norm = Norm(rig.normal(hidden, mean=1, std=0.2), 1e-5)

    def prepare(side):
        ops = side.model_ops(*((*size, format) for size in sizes), hidden=hidden, max_tokens=max(counts))
        down, gate_up, last = (put_linear(side, matrix, format) for matrix in matrices)
        inputs, gamma = side.put(context), side.put(norm)

        def run(tokens):
            sums, stream = side.nans(tokens, hidden, dtype=np.float32), side.put(residual[-tokens:])
            fused, apart = (side.nans(tokens, 2 * width, dtype=np.float32) for _ in range(2))
            ops.project(inputs[-tokens:], down, Store(sums))
            normed = ops.project(inputs[-tokens:], down, AddResidual(stream, gamma))
            ops.project(normed, gate_up, Store(fused))
            ops.project(Normed(stream, gamma), gate_up, Store(apart))
            gated = ops.project(normed, gate_up, Gate(Activation.SILU, side.nans(tokens, 2 * width)))
            ops.project(gated, last, Store(out := side.nans(tokens, 64)))
            return [side.get(array) for array in (sums, stream, fused, apart, out)]

        return run

    check_batches(rig, prepare, counts, (4, 4, 8, 8, 32))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_wide_products_keep_their_bits_on_the_persistent_kernel(make_rig, persistent_launches, dtype):
    rig, hidden, width = make_rig(dtype), 576, 768
    counts = (1, 9, 65, 129, 256, 257, 2305) if rig.gpu.device.kind == "cuda" else (1, 9)
    context, residual = rig.normal(max(counts), 64), rig.normal(max(counts), hidden, std=30)
    residual[::3] /= 16  # so that tokens have different scales
    output, gate_up, ffn_norm = linear(rig, hidden, 64), linear(rig, 2 * width, hidden, bias=True), norm(rig, hidden)

    def prepare(side):
        ops = side.model_ops((64, width), (64, hidden), hidden=hidden, max_tokens=max(counts))
        inputs, w_output, w_gate_up, gamma = map(side.put, (context, output, gate_up, ffn_norm))
        copy = side.identity(width)

        def run(tokens):
            normed = ops.project(inputs[-tokens:], w_output, AddResidual(side.put(residual[-tokens:]), gamma))
            logits = ops.project(normed, w_gate_up, Store(side.nans(tokens, 2 * width, dtype=np.float32)))
            gated = ops.project(normed, w_gate_up, Gate(Activation.SILU, side.nans(tokens, 2 * width)))
            return [side.get(logits), side.get(ops.project(gated, copy, Store(side.nans(tokens, width))))]

        return run

    check_batches(rig, prepare, counts, (16, 32))
    if rig.gpu.device.kind == "cuda" and rig.gpu.device.launcher.target.hopper:
        assert {tiling.activation for tiling in persistent_launches} == {None, Activation.SILU}


@pytest.mark.parametrize("name", ["bf16", "int4", "fp8"])
def test_experts(make_rig, name):
    format, dtype = FORMATS[name]
    rig, routing, width, counts = make_rig(dtype), Routing(16, 3, renormalize=True), 192, (1, 9, 40, 130, 400)
    x = routed_inputs(rig, max(counts), routing.experts)
    sizes = [(routing.experts * 2 * width, HIDDEN), (routing.experts * HIDDEN, width)]
    matrices = [rig.normal(*size, std=size[1] ** -0.5) for size in sizes]

    def prepare(side):
        mixture = MixtureShape(routing, width, format, format)
        ops = side.model_ops(hidden=HIDDEN, max_tokens=max(counts), mixtures=[mixture])
        experts = ExpertWeights(routing, *(put_linear(side, matrix, format) for matrix in matrices))
        norm, copy = Norm(None, 1e-5), side.identity(HIDDEN)

        def run(tokens):
            stream, normed = side.put(x[-tokens:]), side.nans(tokens, HIDDEN)
            logits = side.put_exact(x[-tokens:, : routing.experts].copy())
            plan = StepPlan(side.put(np.zeros((tokens, 3), np.int32)), None, None, None, None)
            value = ops.mix_experts(Normed(stream, norm), logits, experts, None, plan, AddResidual(stream, norm))
            ops.project(value, copy, Store(normed))
            return [side.get(stream), side.get(normed)]

        return run

    check_batches(rig, prepare, counts, (16, 16))


# Each is one sequence's tokens, cut into steps. Rows of up to eight are decoded, on both sides of the edges of tiles
# and segments and across them.
SHORT_CUTS = [(1, 1, 125, 1, 1), (60, 8, 440, 7, 1), (511, 1, 1, 70, 3)]
LONG_CUTS = [
    (1023, 1, 1, 1020, 8),
    (2047, 1, 1, 2046, 1),
    (4093, 5, 1, 1020, 1),
    (700, 3000, 1, 1419, 1),
    (5190, 1, 8, 1, 1),
]


def attend_in_steps(rig, side, shape, params, rows, sequences, **options):
    """Every sequence has the tokens of `rows`, which are qkv and rotary. Returns each one's outputs."""
    plans, blocks = plan_steps(rig, sequences, params.window, **options)
    shapes = [shape] if shape.writes_cache else [replace(shape, layout=QkvLayout.QKV), shape]
    tokens, items = options["query_tokens"], len(sequences) * options["splits"] + 1
    layers = [side.device.attention_ops(each, side.arena, max_rows=items, max_query_tokens=tokens) for each in shapes]
    cache, params, outputs = NanCache(side, shape, blocks), side.put(params), []
    for step, plan in enumerate(plans):
        runs = [np.arange(sum(cuts[:step]), sum(cuts[: step + 1])) for cuts in sequences]
        qkv, rotary = (array[np.concatenate(runs)] for array in rows)
        plan, rotary, out = side.put(plan), side.put_exact(rotary), side.nans(len(qkv), shape.heads * shape.head_dim)
        for ops, each in zip(layers, shapes, strict=True):
            ops.attend(side.put(qkv[:, : each.qkv_width].copy()), params, rotary, cache.blocks, plan, out=out)
        outputs.append(np.split(side.get(out), np.cumsum([len(run) for run in runs[:-1]])))
    cache.assert_gaps_untouched()
    return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]


# Each gives a dtype, a shape's sizes and layout, and the parameters besides the scale.
LAYERS = {
    "plain": ("bf16", (4, 2, 128), QkvLayout.QKV, lambda rig: {}),
    "norms": ("fp16", (5, 1, 128), QkvLayout.QKV, lambda rig: {"norms": head_norms(rig, 128)}),
    "sinks": ("bf16", (3, 1, 64), QkvLayout.QKV, lambda rig: {"sinks": rig.normal(3, std=3), "window": 700}),
    "padded": ("fp16", (2, 2, 96, 32), QkvLayout.GATED_QKV, lambda rig: {"window": 100}),
    "wide": ("bf16", (2, 1, 256), QkvLayout.Q, lambda rig: {"norms": head_norms(rig, 256, centred=True)}),
    "widest": ("fp16", (2, 1, 512), QkvLayout.QK, lambda rig: {"norms": head_norms(rig, 512, values=True)}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_attention_in_prefill_and_in_decoding(make_rig, name):
    dtype, sizes, layout, make_params = LAYERS[name]
    rig = make_rig(dtype)
    shape, params = shape_of(rig, *sizes, layout=layout), AttentionParams(sizes[2] ** -0.5, **make_params(rig))
    on_gpu = rig.gpu.device.kind == "cuda"
    sequences = SHORT_CUTS + LONG_CUTS if on_gpu else [(1, 1, 60, 8, 1), (63, 1, 1, 5, 3)]
    length = max(map(sum, sequences))
    angles = rig.rng.uniform(0, 7, (length, shape.rotary_dim // 2))
    qkv = rig.normal(length, max(shape.qkv_width, replace(shape, layout=QkvLayout.QKV).qkv_width))
    rows = qkv, np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)

    def run(side, sequences, splits=1, query_tokens=1):
        return attend_in_steps(rig, side, shape, params, rows, sequences, splits=splits, query_tokens=query_tokens)

    (whole,), (reference,) = rig.both(lambda side: run(side, [(length,)]))
    rig.assert_close(whole, reference, slack=4)
    found = [
        line
        for splits, query_tokens in [(1, 1), (4, 8), (14, 8)]
        for cuts, got in zip(sequences, run(rig.gpu, sequences, splits, query_tokens), strict=True)
        for line in differences(got, whole[: len(got)], f"{cuts} in {splits} splits")
    ]
    assert not found, "\n".join(found)
