"""Each request's tokens and settings on the device."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.layouts import MAX_PREFIX_TOKENS, MAX_RULES, RULE, SETTINGS, SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, NEW_REQUESTS, PLANS, ROWS, SAMPLES, NewRequest
from tmcy.core.tensor_map import TensorMap
from tmcy.runtime.batch_copy import BatchCopy


class SlotStore:
    """Owns `SlotState`. The host writes a slot's rows once, at ADD; from then on only the device does.

    At PREPARE it derives the step's positions from the slots' lengths.

    Attributes:
        next_ids: the history shifted by one, so that each position has the id that follows it.
    """

    def __init__(self, ops: SamplingOps, device: Device, arena: Arena, slots: int, session_len: int) -> None:
        self._ops, self._device = ops, device
        shapes = (SETTINGS.itemsize // 4,), (MAX_RULES, RULE.itemsize // 4), (MAX_PREFIX_TOKENS,)
        ids = arena.empty((slots * (session_len + 1) + 1,), np.int32)
        history, self.next_ids = ids[:-1].reshape(slots, -1), ids[1:].reshape(slots, -1)
        settings, rules, prefixes = [arena.empty((slots, *shape), np.int32) for shape in shapes]
        self.state = SlotState(history, settings, rules, prefixes, lengths=arena.empty((slots,), np.int32))
        self._rows = [(device.address(array), array.nbytes // slots) for array in (history, settings, rules, prefixes)]

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            for new in env[NEW_REQUESTS]:
                self._add(new, env[COPY])
        elif op is BatchOp.PREPARE:
            plan = env[PLANS][0] if env[PLANS] else None
            self._ops.derive_positions(env[ROWS], self.state, samples=env[SAMPLES], plan=plan)

    def _add(self, new: NewRequest, copy: BatchCopy) -> None:
        history, settings, rules, prefixes = [base + new.slot * stride for base, stride in self._rows]
        ids, sampling, position = new.spec.prompt_ids, new.spec.sampling, 0
        for span in new.state.device_ids:
            copy.stage(history + 4 * position, ids[position : span.start])
            copy.add(history + 4 * span.start, self._device.address(span.array), span.array.nbytes)
            position = span.end
        copy.stage(history + 4 * position, ids[position:])
        copy.stage(history + 4 * len(ids), bytes(4))  # so that the last position has a next id, sampled or not
        copy.stage(settings, sampling.settings)
        copy.stage(rules, sampling.rules)
        copy.stage(prefixes, sampling.prefixes)
