"""Brings pieces of tensors to the device, from files, from arrays or from a random generator."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tmcy.backend.interface import Device, Extent
from tmcy.backend.layouts import Array
from tmcy.checkpoint.expanded import ExpandedTensor
from tmcy.checkpoint.files import StoredTensor
from tmcy.checkpoint.progress import Advance, unseen
from tmcy.checkpoint.tensors import Piece


class Seed(NamedTuple):
    """Stands for a tensor of random numbers."""

    value: int


Origin = StoredTensor | ExpandedTensor | Seed | Array
"""A whole tensor. An array is on the host or on the device."""


def fill(device: Device, writes: Iterable[tuple[Piece, Origin, Array]], advance: Advance = unseen) -> None:
    """Write each piece to its contiguous array. What is a plain run of bytes in a file goes in one bulk read."""
    extents = []
    for piece, origin, out in writes:
        if isinstance(origin, Seed):
            device.fill_normal(out, mean=piece.spec.mean, std=piece.spec.std, seed=origin.value)
        elif isinstance(origin, ExpandedTensor):
            _copy_runs(device, (run[:, piece.slices[1]] for run in origin.runs(piece.slices[0], out.dtype)), out)
        elif not isinstance(origin, StoredTensor):
            _copy(device, origin.reshape(piece.spec.shape)[piece.slices], out)
        elif origin.dtype == out.dtype and piece.real_shape == piece.shape and piece.shape[1:] == piece.spec.shape[1:]:
            skipped = piece.slices[0].start * math.prod(piece.shape[1:]) * origin.dtype.itemsize
            extents.append(Extent(origin.path, origin.offset + skipped, out))
            continue
        else:
            _copy(device, origin.mapped().reshape(piece.spec.shape)[piece.slices], out)
        advance(out.nbytes)
    if extents:
        device.read_files(extents, advance)


def on_host(device: Device, tensor: StoredTensor | Array) -> np.ndarray:
    if isinstance(tensor, StoredTensor):
        return tensor.mapped()
    return tensor if isinstance(tensor, np.ndarray) else device.to_host(tensor)


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two large matrices are equal. It stops at the first run of rows that is not."""
    if first.shape != second.shape:
        return False
    runs = [slice(start, start + 1024) for start in range(0, len(first), 1024)]
    if first.dtype == second.dtype:  # comparing bytes is several times as fast as comparing 16-bit floats
        return all(first[run].tobytes() == second[run].tobytes() for run in runs)
    return all(np.array_equal(first[run].astype(np.float32), second[run].astype(np.float32)) for run in runs)


def _copy_runs(device: Device, runs: Iterable[np.ndarray], out: Array) -> None:
    """The runs of rows come first in `out`, and zeros after them."""
    start = 0
    for run in runs:
        _copy(device, run, out[start : start + len(run)])
        start += len(run)
    device.copy(np.zeros(out[start:].shape, out.dtype), out=out[start:])


def _copy(device: Device, source: Array, out: Array) -> None:
    if source.shape != out.shape:
        device.copy(np.zeros(out.shape, out.dtype), out=out)
    device.copy(source, out=out[tuple(map(slice, source.shape))])
