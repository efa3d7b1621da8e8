"""The reference device's memory: anonymous mappings, whose pages cost nothing until written."""

from __future__ import annotations

import math
import mmap
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_POISON = 0x7FC0
"""Repeated, this is NaN in every float type and far out of range as an index."""

_POISON_LIMIT = 16 << 20
"""Only this many leading bytes of an array are poisoned, so that a huge pool stays uncommitted."""


class Pages(mmap.mmap):
    """The owner of a device array's bytes."""

    def poison(self) -> None:
        np.frombuffer(self, np.uint16, min(len(self), _POISON_LIMIT) // 2).fill(_POISON)


def allocate(shape: tuple[int, ...], dtype: DTypeLike, *, poisoned: bool) -> np.ndarray:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        pages = Pages(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the host has no room for {nbytes:,} bytes") from error
    if poisoned:
        pages.poison()
    return np.ndarray(shape, dtype, buffer=pages)


def pages_of(array: np.ndarray) -> Pages | None:
    """The pages behind a view of device memory; None for anybody else's array."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Pages) else None


def available_bytes() -> int:
    """The memory that the host can give without swapping; all of it where the system does not say."""
    report = Path("/proc/meminfo")
    if report.exists():
        for line in report.read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass
class Budget:
    """The bytes that a device's arenas may still take. Arenas come and go on several threads."""

    free: int
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take(self, nbytes: int) -> None:
        with self._lock:
            if nbytes > self.free:
                raise MemoryError(f"the host has no room for {nbytes:,} bytes: {self.free:,} are free")
            self.free -= nbytes

    def give(self, nbytes: int) -> None:
        with self._lock:
            self.free += nbytes


@dataclass
class _Allocation:
    array: np.ndarray
    zeroed: bool
    saved: np.ndarray | None = None


class HostArena:
    """See `Arena`."""

    def __init__(self, budget: Budget, *, strict: bool) -> None:
        self._budget = budget
        self._strict = strict
        self._allocations: list[_Allocation] = []
        self._resident = True

    @property
    def nbytes(self) -> int:
        return sum(allocation.array.nbytes for allocation in self._allocations)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._allocate(shape, dtype, zeroed=False)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._allocate(shape, dtype, zeroed=True)

    def release(self, *, keep: bool) -> None:
        if not self._resident:
            return
        if keep:
            for allocation in self._allocations:
                allocation.saved = allocation.array.copy()
        for allocation in self._allocations:
            pages = pages_of(allocation.array)
            assert pages is not None
            pages.madvise(mmap.MADV_DONTNEED)
            if self._strict:
                pages.poison()
        self._budget.give(self.nbytes)
        self._resident = False

    def restore(self) -> None:
        if self._resident:
            return
        self._budget.take(self.nbytes)
        for allocation in self._allocations:
            if allocation.saved is not None:
                allocation.array[...], allocation.saved = allocation.saved, None
            elif allocation.zeroed:
                allocation.array.fill(0)
        self._resident = True

    def close(self) -> None:
        self.release(keep=False)
        self._allocations.clear()

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool) -> np.ndarray:
        if not self._resident:
            raise RuntimeError("cannot allocate from an arena that is released or closed")
        array = allocate(shape, dtype, poisoned=self._strict and not zeroed)
        self._budget.take(array.nbytes)
        self._allocations.append(_Allocation(array, zeroed))
        return array
