"""`LoraOps` in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tmcy.backend.interface import Arena
from tmcy.backend.layouts import PADDING, Array, Row
from tmcy.backend.lora import RANK_UNIT, WINDOW_ROWS, LoraMatrices, LoraShapes
from tmcy.backend.reference.streams import HostDriver, Queueing, queued


@dataclass(eq=False)
class _Adapter:
    matrices: Mapping[int, LoraMatrices]
    ptr: int


class LoraAddend(NamedTuple):
    ops: ReferenceLoraOps
    site: int

    def __call__(self, x: np.ndarray, y: np.ndarray, like: slice | None = None) -> None:
        """Add to y. The rows are the step's tokens, or else they all have the adapter of the tokens `like`."""
        tokens = self.ops.token_adapters
        self.ops.add(self.site, tokens[: len(x)] if like is None else np.full(len(x), tokens[like][0]), x, y)


class ReferenceLoraOps(Queueing):
    """A step that names a dropped adapter raises KeyError."""

    def __init__(self, driver: HostDriver, shapes: LoraShapes, arena: Arena) -> None:
        super().__init__(driver)
        self.slot_adapters = arena.zeros((shapes.slots,), np.int64)
        self.token_adapters = arena.empty((shapes.max_tokens,), np.int64)
        self._adapters: WeakValueDictionary[int, _Adapter] = WeakValueDictionary()
        self._described = 0

    def describe(self, matrices: Mapping[int, LoraMatrices], arena: Arena) -> _Adapter:
        self._described += 1
        adapter = self._adapters[self._described] = _Adapter(matrices, self._described)
        return adapter

    @queued
    def group_tokens(self, rows: Array) -> None:
        for row in map(Row._make, rows.tolist()):
            adapter = 0 if row.slot == PADDING else self.slot_adapters[row.slot]
            self.token_adapters[row.token : row.token + row.count] = adapter

    def addend(self, site: int) -> LoraAddend:
        return LoraAddend(self, site)

    def add(self, site: int, adapters: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        for ptr in np.unique(adapters[adapters != 0]).tolist():
            if matrices := self._adapters[ptr].matrices.get(site):
                shrunk = x[adapters == ptr] @ matrices.a.T * matrices.scales.repeat(RANK_UNIT)
                y[adapters == ptr] += shrunk @ _whole_b(matrices)[: y.shape[1]].T


def _whole_b(matrices: LoraMatrices) -> np.ndarray:
    whole = np.zeros((len(matrices.b), len(matrices.a)), np.float32)
    columns = matrices.starts.repeat(WINDOW_ROWS)[:, None] + np.arange(matrices.b.shape[1])
    np.put_along_axis(whole, columns, matrices.b, axis=1)
    return whole
