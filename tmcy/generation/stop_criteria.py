"""Which sampled tokens are kept, and when a sequence ends."""

from __future__ import annotations

from tmcy.backend.interface import SamplingOps
from tmcy.backend.layouts import SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import SAMPLES
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import SAMPLED


class StopCriteria:
    """Appends sampled tokens to their histories, where the next step finds them, and tests stop phrases and length.

    A sequence with drafts keeps its samples for as long as the drafts before them were right.
    """

    def __init__(self, ops: SamplingOps, state: SlotState) -> None:
        self._ops = ops
        self._state = state

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.FORWARD:
            self._ops.commit(env[SAMPLES], self._state, sampled=env[SAMPLED])
