"""Sampled tokens and their logprobs."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.layouts import MAX_LOGPROBS, SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import LOGITS, SAMPLES
from tmcy.core.mirror import Mirror
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FEATURES, PROCESSED_LOGITS, SAMPLED
from tmcy.runtime.phase import Phase, TransferSize


class Sampling:
    """Applies temperature, top-k, top-p and min-p, and samples. The noise depends on the seed and position alone.

    Attributes:
        sampled, logprobs: each phase's results, which stay while the next phase computes.
    """

    def __init__(
        self, ops: SamplingOps, state: SlotState, device: Device, arena: Arena, *, rows: int, vocab: int, phases: int
    ) -> None:
        self._ops = ops
        self._state = state
        self._cutoffs = arena.empty((rows,), np.float32)
        entries = rows * (1 + min(MAX_LOGPROBS, vocab))
        self.sampled = [Mirror(device, arena, (rows, 2)) for _ in range(phases)]
        self.logprobs = [Mirror(device, arena, (entries, 2)) for _ in range(phases)]

    def declare_transfers(self, phase: Phase) -> None:
        phase.declare_download(self.sampled[phase.index], TransferSize.PER_SAMPLE)
        phase.declare_download(self.logprobs[phase.index], TransferSize.PER_LOGPROB)

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is not BatchOp.FORWARD:
            return
        samples, processed = env[SAMPLES], env[PROCESSED_LOGITS]
        sampled = env[SAMPLED] = self.sampled[phase].device[: len(samples)]
        cutoffs = self._cutoffs[: len(samples)]
        self._ops.sample(processed, samples, self._state, sampled=sampled, cutoffs=cutoffs, all_cutoffs=False)
        if env[FEATURES].logprobs:
            out = self.logprobs[phase].device
            self._ops.logprobs(env[LOGITS], processed, samples, self._state, sampled, cutoffs, out=out)
