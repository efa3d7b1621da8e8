import ml_dtypes
import numpy as np
import pytest

from tmcy.backend.layouts import PADDING, StepPlan
from tmcy.backend.model_ops import Norm

pytestmark = pytest.mark.gpu


def plan_of(side, tokens):
    return StepPlan(side.put(np.array(tokens, np.int32)), None, None, None, None)


@pytest.mark.parametrize("width", [64, 576, 8256])
@pytest.mark.parametrize("first_id", [0, 20, -20])
def test_embedding(rig, width, first_id):
    table, history = rig.normal(50, width), rig.rng.integers(50, size=(3, 20), dtype=np.int32)

    def run(side):
        out = side.nans(4, width)
        plan = plan_of(side, [(2, 19, 20), (0, 0, 1), (1, 7, 8), (PADDING, 0, 0)])
        side.model_ops().embed(plan, side.put(history), side.put(table), out=out, first_id=first_id)
        return side.get(out)[:3]

    np.testing.assert_array_equal(*rig.both(run))


@pytest.mark.parametrize(("tokens", "width"), [(5, 64), (5, 8256), (300, 576)])
def test_norm_of_all_rows_and_of_sampled_ones(rig, tokens, width):
    x, norm = rig.normal(tokens, width, std=100), Norm(rig.normal(width), 1e-5)
    samples = np.array([(4, 0, 0, 0), (1, 1, 0, 0), (0, PADDING, 0, 0)], np.int32)

    def run(side):
        ops, out = side.model_ops(), side.nans(tokens + 3, width)
        ops.normalize(side.put(x), side.put(norm), out=out[:tokens])
        ops.normalize(side.put(x), side.put(norm), out=out[tokens:], samples=side.put(samples))
        return side.get(out)

    rig.assert_close(*rig.both(run), slack=0.01)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (5, 8256), (300, 576)])
def test_gathering_the_samples_rows(rig, rows, width):
    x, samples = rig.normal(40, width), rig.rng.integers(40, size=(rows, 4), dtype=np.int32)

    def run(side):
        side.model_ops().gather(side.put(x), side.put(samples), out=(out := side.nans(rows + 1, width))[:rows])
        return side.get(out)

    np.testing.assert_array_equal(*rig.both(run))


@pytest.mark.parametrize("weighted", [True, False], ids=["centred", "weightless"])
def test_norms_with_an_offset_work_in_place(rig, weighted):
    x, norm = rig.normal(5, 8256, std=100), Norm(rig.normal(8256, std=0.01) if weighted else None, 1e-5, weighted)

    def run(side):
        side.model_ops().normalize(rows := side.put(x), side.put(norm), out=rows)
        return side.get(rows)

    rig.assert_close(*rig.both(run), slack=0.01)


@pytest.mark.parametrize("cap", [0.0, 20.0])
def test_scaling_of_rows_and_of_logits(rig, cap):
    x = rig.normal(4, 1000, std=100)

    def run(side):
        ops, arrays = side.model_ops(), [side.put(x), side.put_exact(x)]
        for array in arrays:
            ops.scale(array[:3], 0.3, cap=cap)
        return [side.get(array) for array in arrays]

    (rows, logits), (want, _) = rig.both(run)
    rig.assert_close(rows, want, slack=0.01)
    np.testing.assert_allclose(logits, want, rtol=1e-5)


@pytest.mark.parametrize("source", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, np.int64, np.uint16])
@pytest.mark.parametrize("target", [ml_dtypes.bfloat16, np.float32, np.int32])
def test_copy_converts_types_and_follows_strides(untyped_rig, source, target):
    side, values = untyped_rig.gpu, untyped_rig.rng.integers(100, size=(6, 10)).astype(source)
    out = side.put_exact(np.zeros((5, 12), target))
    side.device.copy(side.put_exact(values)[:, ::-2].T, out=out[:, ::2])
    side.device.copy(values[:, ::2].T, out=out[:, 1::2])
    np.testing.assert_array_equal(side.get(out[:, ::2]), values[:, ::-2].T.astype(np.float32))
    np.testing.assert_array_equal(side.get(out[:, 1::2]), values[:, ::2].T.astype(np.float32))


def test_extremes(untyped_rig):
    side, values = untyped_rig.gpu, untyped_rig.rng.integers(-(2**40), 2**40, size=5000)
    assert side.device.extremes(side.put(values)[::3]) == (values[::3].min(), values[::3].max())


def test_normal_fill(untyped_rig):
    side = untyped_rig.gpu
    out = side.nans(100_000, dtype=np.float32)
    side.device.fill_normal(out, mean=3, std=2, seed=1)
    np.testing.assert_allclose(np.quantile(side.get(out), [0.0228, 0.5, 0.8413]), [-1, 3, 5], atol=0.06)
