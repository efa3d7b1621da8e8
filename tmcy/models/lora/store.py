"""One rank's adapters on its device."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tmcy.backend.interface import Arena, Device, Handle
from tmcy.backend.layouts import Array
from tmcy.backend.lora import RANK_UNIT, WINDOW_ROWS, LoraMatrices, LoraOps, LoraShapes
from tmcy.backend.rounding import ceil_div, round_up
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.tensors import Part
from tmcy.models.lora.peft import MAX_RANK, Factors


class _Loaded(NamedTuple):
    arena: Arena
    adapter: Handle


class _Fusion(NamedTuple):
    """Where an adapter's modules lie in the `LoraMatrices` of one projection."""

    first_ranks: dict[str, int]
    scales: np.ndarray
    starts: np.ndarray
    a_shape: tuple[int, int]
    b_shape: tuple[int, int]


class AdapterStore:
    """Each adapter has an arena of its own, so it comes and goes while steps with the others run.

    Any thread may call the methods, with the device active. Their writes are complete on return.

    Args:
        sites: the parts of each adaptable projection, by `Linear.site`.

    Attributes:
        ops: None until the first adapter comes: without any, there are no kernels to load and no scratch memory.
    """

    def __init__(self, sites: Sequence[Sequence[Part]], dtype: np.dtype, device: Device) -> None:
        self._sites, self._dtype, self._device = sites, dtype, device
        self._lock = threading.Lock()
        self._loaded: dict[int, _Loaded] = {}
        self._scratch: Arena | None = None
        self.ops: LoraOps | None = None

    @property
    def nbytes(self) -> int:
        return sum(arena.nbytes for arena in self._arenas())

    def address(self, adapter: int) -> int:
        """What `LoraOps.slot_adapters` takes for a loaded adapter."""
        return self._loaded[adapter].adapter.ptr

    def check(self, factors: Factors) -> None:
        """Raises CheckpointError unless the adapter fits the model."""
        matrices = {part.module: part.matrix for parts in self._sites for part in parts}
        for module, (a, b, _) in factors.items():
            if module not in matrices:
                raise CheckpointError(
                    f"the adapter changes {module}, which is none of this model's attention or dense FFN projections "
                    "that tmcy can adapt"
                )
            if (shape := (len(b), a.shape[1])) != matrices[module]:
                raise CheckpointError(
                    f"the adapter takes {module} for a matrix of {shape}, but this model's is {matrices[module]}; "
                    "it was trained on another model"
                )

    def load(self, adapter: int, factors: Factors, *, max_tokens: int, slots: int) -> None:
        """Copy in this rank's share of factors that `check` has passed, under a new id."""
        with self._lock:
            ops, arena = self.ops or self._make_ops(max_tokens, slots), self._device.arena()
            try:
                loaded = _Loaded(arena, ops.describe(self._fill(factors, arena), arena))
                self._finish()
            except BaseException:
                self._finish()
                arena.close()
                raise
            self._loaded[adapter] = loaded

    def drop(self, adapter: int) -> None:
        """Free an adapter that no request uses, if it is here."""
        with self._lock:
            if loaded := self._loaded.pop(adapter, None):
                self._finish()
                loaded.arena.close()

    def release(self) -> None:
        """Move the adapters to the host."""
        with self._lock:
            for arena in self._arenas():
                arena.release(keep=arena is not self._scratch)

    def restore(self) -> None:
        with self._lock:
            for arena in self._arenas():
                arena.restore()

    def close(self) -> None:
        with self._lock:
            for arena in self._arenas():
                arena.close()
            self._loaded.clear()

    def _arenas(self) -> list[Arena]:
        return [*([self._scratch] if self._scratch else []), *(each.arena for each in self._loaded.copy().values())]

    def _make_ops(self, max_tokens: int, slots: int) -> LoraOps:
        outputs = max(sum(part.rows.size for part in parts) for parts in self._sites)
        ranks = MAX_RANK * max(len({part.module for part in parts}) for parts in self._sites)
        shapes, scratch = (
            LoraShapes(self._dtype, len(self._sites), outputs, ranks, max_tokens, slots),
            self._device.arena(),
        )
        try:
            self.ops = self._device.lora_ops(shapes, scratch)
        except BaseException:
            scratch.close()
            raise
        self._scratch = scratch
        return self.ops

    def _fill(self, factors: Factors, arena: Arena) -> dict[int, LoraMatrices]:
        """All the matrices are views of one array, since each allocation costs a call to the driver."""
        fusions = {site: fusion for site, parts in enumerate(self._sites) if (fusion := _fuse(parts, factors))}
        shapes = [shape for fusion in fusions.values() for shape in (fusion.a_shape, fusion.b_shape)]
        views = iter(
            _divide(arena.zeros((sum(map(math.prod, shapes)),), self._device.storage_dtype(self._dtype)), shapes)
        )
        scales = self._upload([fusion.scales for fusion in fusions.values()], arena)
        starts = self._upload([fusion.starts for fusion in fusions.values()], arena)
        matrices = {}
        for i, (site, fusion) in enumerate(fusions.items()):
            matrices[site] = LoraMatrices(a=next(views), b=next(views), scales=scales[i], starts=starts[i])
            self._write(self._sites[site], factors, fusion, matrices[site])
        return matrices

    def _upload(self, vectors: list[np.ndarray], arena: Arena) -> list[Array]:
        joined = np.concatenate(vectors)
        self._device.copy(joined, out=(array := arena.empty(joined.shape, joined.dtype)))
        return _divide(array, [vector.shape for vector in vectors])

    def _write(self, parts: Sequence[Part], factors: Factors, fusion: _Fusion, out: LoraMatrices) -> None:
        copy, columns = self._device.copy, parts[0].columns
        for module, first in fusion.first_ranks.items():
            a = factors[module][0][:, columns.start : columns.stop]
            copy(a, out=out.a[first : first + len(a), : a.shape[1]])
        turns = ((np.flatnonzero(fusion.starts[1:] != fusion.starts[:-1]) + 1) * WINDOW_ROWS).tolist()
        for part, top, bottom in _placed(parts, factors):
            b, first = factors[part.module][1][part.rows.start : part.rows.stop], fusion.first_ranks[part.module]
            cuts = [top, *(row for row in turns if top < row < bottom), bottom]
            for start, stop in zip(cuts, cuts[1:], strict=False):
                column = first - int(fusion.starts[start // WINDOW_ROWS])
                copy(b[start - top : stop - top], out=out.b[start:stop, column : column + b.shape[1]])

    def _finish(self) -> None:
        event = self._device.event()
        self._device.driver.record(event.ptr, self._device.current_stream().ptr)
        self._device.driver.synchronize(event.ptr)


def _fuse(parts: Sequence[Part], factors: Factors) -> _Fusion | None:
    """None if the adapter leaves this projection alone."""
    ranks = {part.module: round_up(len(factors[part.module][0]), RANK_UNIT) for part in parts if part.module in factors}
    if not ranks:
        return None
    total, windows = sum(ranks.values()), ceil_div(sum(part.rows.size for part in parts), WINDOW_ROWS)
    first_ranks = dict(zip(ranks, accumulate(ranks.values(), initial=0), strict=False))
    starts, ends = np.full(windows, total), np.zeros(windows, int)
    for part, top, bottom in _placed(parts, factors):
        own, first = slice(top // WINDOW_ROWS, ceil_div(bottom, WINDOW_ROWS)), first_ranks[part.module]
        starts[own], ends[own] = np.minimum(starts[own], first), np.maximum(ends[own], first + ranks[part.module])
    width = max(int((ends - starts).max()), RANK_UNIT)
    scales = [factors[module][2] for module, rank in ranks.items() for _ in range(rank // RANK_UNIT)]
    return _Fusion(
        first_ranks,
        np.array(scales, np.float32),
        np.minimum(starts, total - width).astype(np.int32),
        a_shape=(total, parts[0].columns.size),
        b_shape=(windows * WINDOW_ROWS, width),
    )


def _placed(parts: Sequence[Part], factors: Factors) -> list[tuple[Part, int, int]]:
    """The parts that the adapter changes, each with the projection's rows that it fills, without its padding."""
    tops = accumulate((part.rows.size for part in parts), initial=0)
    return [
        (part, top, top + part.rows.stop - part.rows.start)
        for part, top in zip(parts, tops, strict=False)
        if part.module in factors and part.rows.start < part.rows.stop
    ]


def _divide(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    bounds = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [flat[start:stop].reshape(shape) for start, stop, shape in zip(bounds, bounds[1:], shapes, strict=False)]
