"""The strict backend sees a fused value being read after it has gone stale, as it would be on the GPU."""

import numpy as np
import pytest

from tmcy.backend.model_ops import AddResidual, GemmShapes, Linear, Norm, Store
from tmcy.backend.reference.device import ReferenceDevice

IDENTITY, NORM = Linear(np.eye(8, dtype=np.float32)), Norm(None, 1e-6)


def rows(seed):
    return np.random.default_rng(seed).standard_normal((2, 8), np.float32)


@pytest.fixture
def ops():
    device = ReferenceDevice(strict=True)
    return device.model_ops(GemmShapes(np.dtype(np.float16), 8, 8, frozenset()), device.arena(), max_tokens=2)


def test_a_normed_value_may_be_read_twice_with_other_ops_between(ops):
    value, total = ops.add_residual(rows(0), AddResidual(rows(1), NORM)), rows(0) + rows(1)
    for _ in range(2):
        ops.normalize(rows(2), NORM, out=rows(3))
        result = ops.project(value, IDENTITY, Store(rows(3)))
        np.testing.assert_allclose(result, total / np.sqrt((total**2).mean(axis=1, keepdims=True)), rtol=1e-5)


@pytest.mark.parametrize(
    "between",
    [lambda ops, stream: ops.scale(stream, -1.0), lambda ops, _: ops.add_residual(rows(2), AddResidual(rows(3), NORM))],
    ids=["its stream changes", "another is made"],
)
def test_a_stale_one_is_refused(ops, between):
    value = ops.add_residual(rows(0), AddResidual(stream := rows(1), NORM))
    between(ops, stream)
    with pytest.raises(ValueError, match="a Normed is read after"):
        ops.project(value, IDENTITY, Store(rows(3)))
