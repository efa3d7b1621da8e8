import numpy as np
import pytest

from tmcy.backend.layouts import PADDING, StepPlan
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

pytestmark = pytest.mark.gpu

HIDDEN, WIDTH, SHARED_WIDTH = 256, 192, 128


def routed_inputs(rig, tokens, experts):
    """The router below copies the first columns, which hold well separated numbers, so that rounding
    cannot change a choice. Expert 1 is everyone's best, and has a queue of several tiles."""
    x = rig.normal(tokens, HIDDEN)
    ranks = np.argsort(rig.rng.random((tokens, experts)), axis=1)
    x[:, :experts] = np.where(ranks < 12, 2 - ranks / 4, -1)
    x[:, 1] = 2.5
    return x


@pytest.mark.parametrize(
    ("experts", "chosen", "shared", "up_format", "down_format"),
    [
        (8, 2, False, None, None),
        (60, 4, True, None, None),
        (128, 8, False, None, None),
        (8, 2, True, Int4(64), Int4(64)),
        (16, 3, False, Fp8(1), Fp8(1)),
        (32, 4, False, Fp4(32), Fp4(32)),
        (8, 2, False, None, Fp8(1)),  # the second product has the smaller tiles
    ],
)
def test_mixture(rig, experts, chosen, shared, up_format, down_format):
    router = Linear(np.eye(experts + shared, HIDDEN, dtype=np.float32))
    sizes = [
        (experts * 2 * WIDTH, HIDDEN),
        (experts * HIDDEN, WIDTH),
        (2 * SHARED_WIDTH, HIDDEN),
        (HIDDEN, SHARED_WIDTH),
    ]
    matrices = [rig.normal(*size, std=size[1] ** -0.5) for size in sizes]
    norm, next_norm = Norm(np.ones(HIDDEN, np.float32), 1e-5), Norm(rig.normal(HIDDEN, mean=1, std=0.1), 1e-5)
    inputs = [routed_inputs(rig, tokens, experts) for tokens in (2, 4, 5, 9, 70, 300)]

    def run(side):
        def linear(matrix, format):
            if format is None:
                return Linear(side.put(matrix))
            weight = side.device.quantized(format, matrix.shape, side.model_dtype, side.arena)
            side.device.pack(side.put(matrix), out=weight)
            return Linear(weight)

        routing = Routing(experts, chosen, renormalize=not shared)
        shapes = [(HIDDEN, HIDDEN), (2 * SHARED_WIDTH, HIDDEN, up_format), (HIDDEN, SHARED_WIDTH, down_format)]
        mixtures = [MixtureShape(routing, WIDTH, up_format, down_format)]
        ops = side.model_ops(*shapes, hidden=HIDDEN, max_tokens=300, mixtures=mixtures)
        gate_up, down, shared_gate_up, shared_down = map(linear, matrices, 2 * [up_format, down_format])
        mixture = ExpertWeights(routing, gate_up, down, gates_shared=shared)
        gamma, next_gamma, w_router, copy = side.put(norm), side.put(next_norm), side.put(router), side.identity(HIDDEN)

        def mix(x, plan, epilogue):
            x, tokens, addend = Normed(x, gamma), len(x), None
            if shared:
                gated = ops.project(x, shared_gate_up, Gate(Activation.SILU, side.nans(tokens, 2 * SHARED_WIDTH)))
                addend = ops.project(gated, shared_down, Store(side.nans(tokens, HIDDEN)))
            logits = ops.project(x, w_router, Store(side.nans(tokens, experts // 8 * 8 + 8, dtype=np.float32)))
            return ops.mix_experts(x, logits, mixture, addend, plan, epilogue)

        results = []
        for values in inputs:
            tokens = np.zeros((len(values), 3), np.int32)
            tokens[-1, 0], values[-1] = PADDING, np.nan
            plan = StepPlan(side.put(tokens), None, None, None, None)
            added, replaced, normed = side.put(values), side.put(values), side.nans(*values.shape)
            mix(replaced, plan, Store(replaced))
            ops.project(mix(added, plan, AddResidual(added, next_gamma)), copy, Store(normed))
            results += [side.get(array)[:-1] for array in (added, replaced, normed)]
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=8)


@pytest.mark.parametrize(
    ("routing", "activation"),
    [
        (Routing(8, 2, renormalize=False, sigmoid=True), Activation.GELU_TANH),
        (Routing(32, 4, renormalize=True, logit_scale=0.5), Activation.CLAMPED_SWIGLU),
        (Routing(160, 8, renormalize=True, sigmoid=True, scale=2.5), Activation.SILU),
        (Routing(256, 8, renormalize=True, sigmoid=True, scale=2.5, groups=8, top_groups=4), Activation.SILU),
        (Routing(36, 4, renormalize=True, sigmoid=True, groups=6, top_groups=1), Activation.SILU),
    ],
    ids=["plain", "softmax", "scaled", "groups", "one group"],
)
def test_routing_with_biases_scales_and_an_ungated_shared_expert(rig, routing, activation):
    count, tokens = routing.experts, 70
    x, shared, norm = rig.normal(tokens, 64), rig.normal(tokens, 64), Norm(rig.normal(64, std=0.1), 1e-5, centred=True)
    logits, bias = (rig.rng.normal(0, std, size).astype(np.float32) for std, size in [(2, (tokens, 264)), (0.2, count)])
    gate_up, down = (
        Linear(rig.normal(count * rows, 64, std=0.125), rig.normal(count * rows, std=0.3)) for rows in (128, 64)
    )

    def run(side):
        ops = side.model_ops(max_tokens=tokens, mixtures=[MixtureShape(routing, 64, activation=activation)])
        vectors = side.put_exact(bias) if routing.sigmoid else None, side.put_exact(1 - bias)
        experts = ExpertWeights(routing, side.put(gate_up), side.put(down), activation, *vectors)
        plan, gamma = StepPlan(side.put(np.zeros((tokens, 3), np.int32)), None, None, None, None), side.put(norm)
        arguments = Normed(side.put(x), gamma), side.put_exact(logits), experts, side.put(shared), plan
        stored = ops.mix_experts(*arguments, Store(side.nans(tokens, 64)))
        added = ops.mix_experts(*arguments, AddResidual(side.put(x), post_norm=gamma, scale=0.5))
        return np.stack([side.get(stored), side.get(added)])

    rig.assert_close(*rig.both(run), slack=16)
