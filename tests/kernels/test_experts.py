import numpy as np
import pytest

from tmcy.backend.interface import Experts, Linear, Norm
from tmcy.backend.layouts import PADDING, StepPlan
from tmcy.backend.quantized import Fp8, Int4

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
    ("experts", "chosen", "shared", "format"),
    [(8, 2, False, None), (60, 4, True, None), (128, 8, False, None), (8, 2, True, Int4(64)), (16, 3, False, Fp8(1))],
)
def test_mixture(rig, experts, chosen, shared, format):
    router = Linear(np.eye(experts + shared, HIDDEN, dtype=np.float32))
    sizes = [
        (experts * 2 * WIDTH, HIDDEN),
        (experts * HIDDEN, WIDTH),
        (2 * SHARED_WIDTH, HIDDEN),
        (HIDDEN, SHARED_WIDTH),
    ]
    matrices = [rig.normal(*size, std=size[1] ** -0.5) for size in sizes]
    norm, next_norm = Norm(np.ones(HIDDEN, np.float32), 1e-5), Norm(rig.normal(HIDDEN, mean=1, std=0.1), 1e-5)
    inputs = [routed_inputs(rig, tokens, experts) for tokens in (2, 9, 70, 300)]

    def run(side):
        def linear(matrix):
            if format is None:
                return Linear(side.put(matrix))
            weight = side.device.quantized(format, matrix.shape, side.model_dtype, side.arena)
            side.device.pack(side.put(matrix), out=weight)
            return Linear(weight)

        sizes = {"experts": experts, "experts_per_token": chosen, "expert_intermediate": WIDTH}
        formats = (format,) if format else ()
        ops = side.model_ops(
            hidden=HIDDEN, intermediate=SHARED_WIDTH * shared, max_tokens=300, formats=formats, **sizes
        )
        gate_up, down, *others = map(linear, matrices)
        mixture = Experts(side.put(router), gate_up, down, not shared, tuple(others) if shared else None)
        gamma, next_gamma, copy = (
            side.put(norm),
            side.put(next_norm),
            side.put(Linear(np.eye(HIDDEN, dtype=np.float32))),
        )
        results = []
        for values in inputs:
            tokens = np.zeros((len(values), 3), np.int32)
            tokens[-1, 0], values[-1] = PADDING, np.nan
            plan = StepPlan(side.put(tokens), None, None, None, None)
            added, replaced, normed = side.put(values), side.put(values), side.nans(*values.shape)
            ops.add_experts(replaced, mixture, plan, norm=gamma, replace=True)
            ops.add_experts(added, mixture, plan, norm=gamma, next_norm=next_gamma)
            ops.project(added, copy, norm=next_gamma, out=normed)
            results += [side.get(array)[:-1] for array in (added, replaced, normed)]
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=8)
