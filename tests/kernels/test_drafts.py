import numpy as np
import pytest

from tmcy.backend.layouts import PADDING, SETTINGS, Row, SlotState, SplitPolicy, StepPlan

pytestmark = pytest.mark.gpu

# By slot: its length, its limit and whether it has a grammar. Some have room for few drafts, or for none.
SLOTS = [(1, 500, 0), (60, 500, 0), (300, 500, 0), (64, 66, 0), (64, 65, 0), (90, 95, 0), (40, 500, 1), (7, 500, 0)]
ROWS = np.int32(
    [Row(slot, 0, 1, 0, 1, 70, 0, slot != 7, 0, 10 * slot, 0, 0) for slot in (2, 0, 7, 1, 3, 6, 4, 5)]
    + [Row(PADDING, 0, 3, 0, 0, 0, 0, 3, 0, 0, 0, 0), [0] * len(Row._fields)]
)


def slot_state(side):
    settings = np.zeros(len(SLOTS), SETTINGS)
    lengths, settings["max_length"], settings["guided"] = np.int32(SLOTS).T
    history = np.random.default_rng(0).integers(0, 50, (len(SLOTS), 501), np.int32)
    return side.put(SlotState(history, settings.view(np.int32).reshape(len(SLOTS), -1), None, None, lengths.copy()))


@pytest.mark.parametrize(("count", "tokens"), [(1, 1), (1, 2), (7, 7), (15, 16)])
def test_plan_block(untyped_rig, count, tokens):
    def run(side):
        shapes = (len(ROWS) * tokens, 3), (len(ROWS) * 3, 6), (len(ROWS) * count, 4)
        planned, work, samples = (side.put(np.full(shape, -7, np.int32)) for shape in shapes)
        state, plan = slot_state(side), StepPlan(planned, work, None, None, samples, tokens)
        ops = side.device.draft_ops(side.model_dtype)
        ops.plan_block(side.put(ROWS), state, SplitPolicy(30, 1), count=count, mask_id=99, out=plan)
        return [side.get(array) for array in (planned, work, samples, state.history)]

    for got, want in zip(*untyped_rig.both(run), strict=True):
        np.testing.assert_array_equal(got, want)


def test_embed_previous_and_add_logits(untyped_rig):
    table, terms, logits = (untyped_rig.normal(*shape) for shape in [(50, 320), (3, 2112), (3, 2176)])
    samples = np.int32([(0, 2, 300, 0), (0, 0, 1, 0), (0, PADDING, 0, 0)])

    def run(side):
        ops, rows, out = side.device.draft_ops(side.model_dtype), side.nans(3, 320), side.put_exact(logits)
        ops.embed_previous(side.put(samples), slot_state(side), side.put(table), out=rows)
        ops.add_logits(side.put_exact(terms), out=out)
        return side.get(rows)[:2], side.get(out)

    for got, want in zip(*untyped_rig.both(run), strict=True):
        np.testing.assert_array_equal(got, want)
