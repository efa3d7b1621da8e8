"""Each request's tokens and settings on the device."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import MAX_PREFIX_TOKENS, MAX_RULES, RULE, SETTINGS, SlotState
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import NEWCOMERS, Newcomer
from tmcy.runtime.batch_copy import BatchCopy


class SlotStore:
    """Owns `SlotState`. A slot's rows are written once, at ADD; from then on only draws are added."""

    def __init__(self, device: Device, arena: Arena, slots: int, session_len: int) -> None:
        self._device = device
        shapes = (session_len,), (SETTINGS.itemsize // 4,), (MAX_RULES, RULE.itemsize // 4), (MAX_PREFIX_TOKENS,)
        arrays = [arena.empty((slots, *shape), np.int32) for shape in shapes]
        self.state = SlotState(*arrays)
        self._rows = [(device.address(array), array.nbytes // slots) for array in arrays]

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            for newcomer in env[NEWCOMERS]:
                self._add(newcomer, env[COPY])

    def _add(self, newcomer: Newcomer, copy: BatchCopy) -> None:
        history, settings, rules, prefixes = [base + newcomer.slot * stride for base, stride in self._rows]
        position = 0
        for span in newcomer.device_ids:
            copy.stage(history + 4 * position, newcomer.ids[position : span.start])
            copy.add(history + 4 * span.start, self._device.address(span.array), span.array.nbytes)
            position = span.end
        copy.stage(history + 4 * position, newcomer.ids[position:])
        copy.stage(settings, newcomer.recipe.settings)
        copy.stage(rules, newcomer.recipe.rules)
        copy.stage(prefixes, newcomer.recipe.prefixes)
