"""When a sequence ends."""

from __future__ import annotations

from tmcy.backend.interface import SamplingOps
from tmcy.backend.layouts import Outcome, SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import SAMPLES
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import DRAWS

FAILURES: dict[int, str] = {
    Outcome.NOT_FINITE: "the logits hold NaN or infinity; if the model runs in float16, try dtype='bfloat16'",
    Outcome.NOTHING_ALLOWED: "every token is forbidden, by bad_token_ids, min_new_tokens or the grammar",
}
"""What to tell the caller of the outcomes that are errors."""


class StopCriteria:
    """Appends each draw to its history, where the next step finds it, and tests stop phrases and length."""

    def __init__(self, ops: SamplingOps, state: SlotState) -> None:
        self._ops = ops
        self._state = state

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.FORWARD:
            self._ops.commit(env[SAMPLES], self._state, draws=env[DRAWS])
