"""Biases, penalties, bans and masks."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, SamplingOps
from tmcy.backend.layouts import SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import LOGITS, SAMPLES
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FEATURES, MASKS, PROCESSED_LOGITS


class LogitsProcessor:
    """Writes processed logits beside the raw ones, which raw logprobs still need."""

    def __init__(self, ops: SamplingOps, state: SlotState, arena: Arena, *, rows: int, width: int) -> None:
        self._ops = ops
        self._state = state
        self._processed = arena.empty((rows, width), np.float32)

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is not BatchOp.FORWARD:
            return
        logits = processed = env[LOGITS]
        if env[FEATURES].processed:
            processed = self._processed[: len(logits)]
            self._ops.process(logits, env[SAMPLES], self._state, env[MASKS], out=processed)
        env[PROCESSED_LOGITS] = processed
