"""Packs quantised matrices through a staging buffer, so that the device never holds a model's sources whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.backend.quantized import Fp8, Quantized
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.filling import Origin, fill
from tmcy.checkpoint.formats import Encoding, Unquantized
from tmcy.checkpoint.progress import progress
from tmcy.checkpoint.tensors import WIDTH_UNIT, Part, Piece

STAGING_BYTES = 512 << 20
"""The buffer's size, unless one module needs more or all need less."""

_ALIGNMENT = 256


class PackedMatrix:
    """A quantised matrix that stacks the rows of several modules. `weight` is set by whoever allocates it."""

    weight: Quantized

    def __init__(self, parts: Sequence[Part], encoding: Encoding) -> None:
        self.rows: list[PackedRows] = []
        height = 0
        for part in parts:
            self.rows.append(rows := PackedRows(self, height, part, encoding))
            if any(size % WIDTH_UNIT for size in rows.shape):
                raise CheckpointError(f"{part.module} is {rows.shape}, but quantised sizes must be multiples of 64")
            height += part.rows.size
        self.shape, self.format = (height, parts[0].columns.size), encoding.format
        if isinstance(self.format, Fp8) and any(rows.first_row % self.format.rows for rows in self.rows):
            self.format = Fp8(rows=1)


@dataclass(frozen=True)
class PackedRows:
    """The rows that one module gives a `PackedMatrix`."""

    matrix: PackedMatrix
    first_row: int
    part: Part
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, int]:
        return self.part.rows.size, self.part.columns.size

    @cached_property
    def pieces(self) -> list[Piece]:
        specs = self.encoding.tensors(self.part.module, self.part.matrix)
        return [spec.cut(self.part.rows, self.part.columns) for spec in specs]

    def from_16_bits(self) -> PackedRows:
        """The same rows, to be quantised from the module's plain weight."""
        return replace(self, encoding=Unquantized(self.encoding.format))


class PackTask(NamedTuple):
    """`origins` are in the order of the rows' pieces. `order` is `Int4Source.order`, on the host."""

    rows: PackedRows
    origins: Sequence[Origin]
    order: np.ndarray | None = None


class _Need(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return round_up(self.nbytes, _ALIGNMENT)


def pack_all(device: Device, tasks: Sequence[PackTask], dtype: np.dtype, description: str | None = None) -> None:
    """Write each task's rows to their matrix. `dtype` is the storage dtype. Complete on return.

    With a `description`, a long run shows its progress.
    """
    if not tasks:
        return
    needs = [_needs(task, dtype) for task in tasks]
    sizes = [sum(need.room for need in task_needs) for task_needs in needs]
    capacity = max(*sizes, min(sum(sizes), STAGING_BYTES, device.free_bytes() // 2))
    arena = device.arena()
    try:
        buffer = arena.empty((capacity,), np.uint8)
        with progress(description, sum(sizes)) as advance:
            for batch in _batches(sizes, capacity):
                views = _carve(buffer, [need for i in batch for need in needs[i]])
                _pack_batch(device, [(tasks[i], [next(views) for _ in needs[i]]) for i in batch])
                _finish(device)
                advance(sum(sizes[i] for i in batch))
    finally:
        _finish(device)
        arena.close()


def _pack_batch(device: Device, staged: list[tuple[PackTask, list[Array]]]) -> None:
    fill(
        device,
        (write for task, arrays in staged for write in zip(task.rows.pieces, task.origins, arrays, strict=False)),
    )
    for (rows, _, host_order), arrays in staged:
        order = None
        if host_order is not None:
            order = arrays.pop()
            device.copy(host_order, out=order)
        device.pack(rows.encoding.source(arrays, rows.shape, order), out=rows.matrix.weight, first_row=rows.first_row)


def _needs(task: PackTask, dtype: np.dtype) -> list[_Need]:
    """An array for each piece, and then one for the order. Scales keep their own precision."""
    if isinstance(task.rows.encoding, Unquantized):
        return [_Need(task.rows.shape, dtype)]
    tensors: Sequence[Array] = task.origins  # only plain weights are ever random
    needs = [_Need(piece.shape, tensor.dtype) for piece, tensor in zip(task.rows.pieces, tensors, strict=True)]
    return needs if task.order is None else [*needs, _Need(task.order.shape, np.dtype(np.int32))]


def _batches(sizes: list[int], capacity: int) -> Iterator[range]:
    first, used = 0, 0
    for i, size in enumerate(sizes):
        if used + size > capacity:
            yield range(first, i)
            first, used = i, 0
        used += size
    yield range(first, len(sizes))


def _carve(buffer: Array, needs: list[_Need]) -> Iterator[Array]:
    start = 0
    for need in needs:
        yield buffer[start : start + need.nbytes].view(need.dtype).reshape(need.shape)
        start += need.room


def _finish(device: Device) -> None:
    event = device.event()
    device.driver.record(event.ptr, device.current_stream().ptr)
    device.driver.synchronize(event.ptr)
