"""Hopper's kernel for wide products. Most cases pretend that the card has six SMs, so that small matrices are wide."""

from itertools import product

import numpy as np
import pytest

from tests.kernels.test_products import linear, norm
from tmcy.backend.gpu import variants
from tmcy.backend.gpu.persistent_tiling import BLOCK_MS, persistent_tiling
from tmcy.backend.model_ops import Activation, AddResidual, Gate, Linear, Store
from tmcy.backend.quantized import Int4

SILU = Activation.SILU
TOKENS = [97, 128, 129, 160, 161, 192, 193, 224, 225, 256, 257, 513, 2305]


def on_hopper(rig):
    return rig.gpu.device.launcher.target.hopper


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "width", "activation"),
    [(64, 1088, SILU), (576, 704, Activation.GELU_TANH), (192, 768, Activation.CLAMPED_SWIGLU)],
)
def test_gating_after_a_norm_that_the_product_before_it_began(rig, persistent_launches, hidden, width, activation):
    """The depths are shorter and longer than the ring, and two of the widths leave a cluster's second block no rows."""
    context, residual = rig.normal(max(TOKENS), 64), rig.normal(max(TOKENS), hidden, std=30)
    residual[::2] /= 16  # so that tokens have different scales
    context[-1] = np.nan  # a padding row, which must reach no other
    output, gate_up, ffn_norm = linear(rig, hidden, 64), linear(rig, 2 * width, hidden, bias=True), norm(rig, hidden)

    def run(side):
        ops = side.model_ops((64, width), (64, hidden), hidden=hidden, max_tokens=len(context))
        inputs, w_output, w_gate_up, gamma = map(side.put, (context, output, gate_up, ffn_norm))
        copy, results = side.identity(width), []
        for tokens in TOKENS:
            normed = ops.project(inputs[-tokens:], w_output, AddResidual(side.put(residual[-tokens:]), gamma))
            value = ops.project(normed, w_gate_up, Gate(activation, side.nans(tokens, 2 * width)))
            results.append(side.get(ops.project(value, copy, Store(side.nans(tokens, width))))[:-1])
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=32)
    if on_hopper(rig):
        assert len(persistent_launches) == len(TOKENS) and {tiling.block_m for tiling in persistent_launches} == set(
            BLOCK_MS
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("vocab", "bias"), [(1283, False), (2056, True)])
def test_logits_of_any_vocabulary(rig, persistent_launches, vocab, bias):
    x, head, counts = rig.normal(256, 448), linear(rig, vocab, 448, bias=bias), (129, 161, 224, 255, 256)

    def run(side):
        ops, inputs, w = side.model_ops((vocab, 448), max_tokens=len(x)), side.put(x), side.put(head)
        outs = [side.nans(tokens + 1, -(-vocab // 8) * 8, dtype=np.float32) for tokens in counts]
        for out in outs:
            ops.project(inputs[: len(out) - 1], w, Store(out[:-1]))
        return [side.get(out)[:, :vocab] for out in outs]

    for got, want in zip(*rig.both(run), strict=True):
        np.testing.assert_allclose(got[:-1], want[:-1], rtol=1e-5, atol=1e-5, equal_nan=False)
        assert np.isnan(got[-1]).all(), "wrote past the last token"
    assert len(persistent_launches) == len(counts) * on_hopper(rig)


@pytest.mark.gpu
def test_quantised_gates_are_expanded_for_it_only_above_their_own_kernels_limit(fine_rig, persistent_launches):
    rig, format, width = fine_rig, Int4(), 768
    x, values = rig.normal(513, 256), rig.normal(2 * width, 256, std=1 / 16)

    def run(side):
        ops, copy = side.model_ops((*values.shape, format), (64, width), max_tokens=len(x)), side.identity(width)
        weight = side.device.quantized(format, values.shape, side.model_dtype, side.arena)
        side.device.pack(side.put(values), out=weight)
        results = []
        for tokens in (512, 513):
            value = ops.project(side.put(x[:tokens]), Linear(weight), Gate(SILU, side.nans(tokens, 2 * width)))
            results.append(side.get(ops.project(value, copy, Store(side.nans(tokens, width)))))
        return np.concatenate(results)

    rig.assert_close(*rig.both(run), slack=32)
    assert len(persistent_launches) == on_hopper(rig)


@pytest.mark.gpu
def test_a_models_variants_of_it_are_loaded_before_its_first_step(untyped_rig, persistent_launches):
    side, matrices = untyped_rig.gpu, [(1536, 64, None, SILU), (2048, 64, None, None, True), (2048, 64)]
    ops, x = side.model_ops(*matrices, max_tokens=300), side.nans(300, 64)
    for tokens in range(10, 301, 10):
        ops.project(x[:tokens], Linear(side.nans(1536, 64)), Gate(SILU, side.nans(tokens, 1536)))
        ops.project(x[:tokens], Linear(side.nans(2048, 64)), Store(side.nans(tokens, 2048, dtype=np.float32)))
    loaded = {variant for variant in ops.dispatch.variants() if variant.source == "gemm/persistent.cu"}
    assert loaded == {variants.persistent_gemm(untyped_rig.dtype, tiling) for tiling in persistent_launches}
    assert len(loaded) == 9 * on_hopper(untyped_rig)


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_every_tiling_fits_the_card_and_gives_each_cluster_a_tile(multiprocessors):
    sizes = product(range(1, 8500, 37), (128, 6144, 28672, 128256), (SILU, None))
    chosen = {size: tiling for size in sizes if (tiling := persistent_tiling(*size, multiprocessors))}
    assert {tiling.block_m for tiling in chosen.values()} == set(BLOCK_MS)
    for (tokens, rows, _), tiling in chosen.items():
        assert 1 <= tiling.clusters <= min(multiprocessors // 2, -(-rows // 256) * -(-tokens // tiling.block_m))
        assert tiling.stages >= 4 and tiling.shared_bytes + 4 * tiling.block_m + 16 * tiling.stages <= 227 << 10
