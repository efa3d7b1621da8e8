"""Packs quantised matrices through a staging buffer, so that the device never holds a model's sources whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.backend.quantized import Quantized
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.filling import Origin, fill
from tmcy.checkpoint.formats import Unquantized
from tmcy.checkpoint.layout import Slab

STAGING_BYTES = 512 << 20
"""The buffer's size, unless one module needs more or all need less."""

_ALIGNMENT = 256


class PackJob(NamedTuple):
    """`origins` are in the order of the slab's pieces. `order` is `Int4Source.order`, on the host."""

    slab: Slab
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


def pack_all(device: Device, jobs: Sequence[PackJob], matrices: Mapping[str, Quantized], dtype: np.dtype) -> None:
    """Write each job's rows to the matrix of its role. `dtype` is the storage dtype. Complete on return."""
    if not jobs:
        return
    needs = [_needs(job, dtype) for job in jobs]
    sizes = [sum(need.room for need in job_needs) for job_needs in needs]
    capacity = max(*sizes, min(sum(sizes), STAGING_BYTES, device.free_bytes() // 2))
    arena = device.arena()
    try:
        buffer = arena.empty((capacity,), np.uint8)
        for batch in _batches(sizes, capacity):
            views = _carve(buffer, [need for i in batch for need in needs[i]])
            _pack_batch(device, [(jobs[i], [next(views) for _ in needs[i]]) for i in batch], matrices)
            _finish(device)
    finally:
        _finish(device)
        arena.close()


def _pack_batch(device: Device, staged: list[tuple[PackJob, list[Array]]], matrices: Mapping[str, Quantized]) -> None:
    fill(device, (write for job, arrays in staged for write in zip(job.slab.pieces, job.origins, arrays, strict=False)))
    for (slab, _, host_order), arrays in staged:
        order = None
        if host_order is not None:
            order = arrays.pop()
            device.copy(host_order, out=order)
        device.pack(slab.encoding.source(arrays, slab.shape, order), out=matrices[slab.role], first_row=slab.first_row)


def _needs(job: PackJob, dtype: np.dtype) -> list[_Need]:
    """An array for each piece, and then one for the order. Scales keep their own precision."""
    if isinstance(job.slab.encoding, Unquantized):
        return [_Need(job.slab.shape, dtype)]
    tensors: Sequence[Array] = job.origins  # only plain weights are ever random
    needs = [_Need(piece.shape, tensor.dtype) for piece, tensor in zip(job.slab.pieces, tensors, strict=True)]
    return needs if job.order is None else [*needs, _Need(job.order.shape, np.dtype(np.int32))]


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
