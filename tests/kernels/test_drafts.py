import numpy as np
import pytest

from tmcy.backend.layouts import PADDING, SETTINGS, Row, SlotState, SplitPolicy, StepPlan
from tmcy.backend.model_ops import Norm

pytestmark = pytest.mark.gpu

LENGTHS = [1, 2, 40, 1025, 5000, 300, 300, 300]
WIDTH = 5020


def sequences(side, rng, alphabet):
    """Slot 5 has room for two drafts, slot 6 a grammar, and slot 7 is in mid-prompt. Each row has three tokens."""
    settings = np.zeros(len(LENGTHS), SETTINGS)
    settings["max_length"], settings["max_length"][5], settings["guided"][6] = WIDTH, 303, 1
    history = rng.integers(alphabet, size=(len(LENGTHS), WIDTH), dtype=np.int32)
    blank = Row(*[0] * len(Row._fields))
    rows = [
        blank._replace(slot=slot, token=3 * slot, count=3, samples=int(slot != 7), table=9 * slot) for slot in range(8)
    ]
    rows += [blank._replace(slot=PADDING, count=2, samples=2), blank]
    state = SlotState(history, settings.view(np.int32).reshape(-1, 16), None, None, np.array(LENGTHS, np.int32))
    return side.put(np.array(rows, np.int32)), side.put(state)


@pytest.mark.parametrize("alphabet", [1, 3, 50, 10**5])
def test_look_up(untyped_rig, alphabet):
    def run(side):
        rows, state = sequences(side, np.random.default_rng(1), alphabet)
        side.device.draft_ops(side.model_dtype).look_up(rows, state, 15)
        return side.get(state.history)

    np.testing.assert_array_equal(*untyped_rig.both(run))


@pytest.mark.parametrize(("index", "shift"), [(0, 0), (0, 1), (1, 1), (2, 0)])
def test_plan_pass_and_write_drafts(untyped_rig, index, shift):
    def run(side):
        rows, state = sequences(side, np.random.default_rng(1), 50)
        positions = [
            (slot, max(0, length - 2 - slot % 3) + i, 0) for slot, length in enumerate(LENGTHS) for i in range(3)
        ]
        step = StepPlan(side.put(np.array(positions, np.int32)), None, None, None, None)
        tokens, work, samples = (side.put(np.full(shape, -7, np.int32)) for shape in [(10, 3), (400, 6), (10, 4)])
        ops, out = side.device.draft_ops(side.model_dtype), StepPlan(tokens, work, None, None, samples)
        ops.plan_pass(rows, step, state, SplitPolicy(400, 2), index=index, shift=shift, out=out)
        ops.write_drafts(samples, side.put(np.arange(100, 120, dtype=np.int32).reshape(10, 2)), state)
        return [side.get(array) for array in (tokens, work, samples, state.history)]

    for pair in zip(*untyped_rig.both(run), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("width", [64, 4160])
def test_place_and_map_logits(rig, width):
    x, gamma, logits = rig.normal(5, width), rig.normal(width, mean=1), rig.normal(3, 72)
    sources = rig.rng.integers(-1, 70, 1500).astype(np.float32)

    def run(side):
        ops, out, mapped = (
            side.device.draft_ops(side.model_dtype),
            side.nans(3, 2 * width),
            side.nans(3, 1504, dtype="f4"),
        )
        samples = side.put(np.array([[4, 0, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]], np.int32))
        ops.place(side.put(x)[:3], out=out, part=1)
        ops.place(side.put(x), out=out, norm=side.put(Norm(gamma, 1e-5)), samples=samples)
        ops.map_logits(side.put_exact(logits), side.put_exact(sources), out=mapped)
        return side.get(out), side.get(mapped)

    got, want = rig.both(run)
    rig.assert_close(got[0], want[0], slack=1)
    np.testing.assert_array_equal(got[1], want[1])
