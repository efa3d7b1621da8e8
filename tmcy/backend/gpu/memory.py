"""Memory that the engine owns, outside CuPy's pools: pinned arrays, and arenas at fixed addresses."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from tmcy.backend.gpu.calls import call
from tmcy.backend.layouts import Array
from tmcy.backend.rounding import round_up

ALIGNMENT = 256


def pinned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(nbytes, 1)), 0)
    return np.frombuffer(memory, np.uint8, nbytes).view(dtype).reshape(shape)


class _AddressRange:
    """Reserved addresses, of which the first `mapped` bytes have pages."""

    def __init__(self, index: int, size: int) -> None:
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page: int = call(driver.cuMemGetAllocationGranularity, self._properties, minimum)
        self.size = round_up(size, self.page)
        self.base = int(call(driver.cuMemAddressReserve, self.size, 0, 0, 0))
        self.mapped = 0
        self._pieces: list[int] = []

    def map(self, nbytes: int) -> None:
        """Give the first `nbytes` pages, if they have none yet."""
        start, size = self.base + self.mapped, round_up(nbytes, self.page) - self.mapped
        if size <= 0:
            return
        try:
            if self.mapped + size > self.size:
                raise MemoryError
            pages = call(driver.cuMemCreate, size, self._properties, 0)
        except MemoryError:
            free = call(driver.cuMemGetInfo)
            raise MemoryError(
                f"the GPU has {free / 2**20:,.0f} MiB free, and {size / 2**20:,.0f} MiB are needed"
            ) from None
        try:
            call(driver.cuMemMap, start, size, 0, pages, 0)
        finally:
            call(driver.cuMemRelease, pages)  # the mapping keeps them
        self._pieces.append(size)
        self.mapped += size
        call(driver.cuMemSetAccess, start, size, [self._access], 1)

    def unmap(self) -> None:
        while self._pieces:
            size = self._pieces.pop()
            self.mapped -= size
            call(driver.cuMemUnmap, self.base + self.mapped, size)

    def free(self, activate: Callable[[], AbstractContextManager[object]]) -> None:
        with activate():
            self.unmap()
            call(driver.cuMemAddressFree, self.base, self.size)


class CudaArena:
    """An `Arena` on the driver's virtual memory calls. Arrays follow one another, and keep it alive."""

    def __init__(self, index: int, activate: Callable[[], AbstractContextManager[object]]) -> None:
        self._index = index
        self._range = _AddressRange(index, cupy.cuda.Device(index).mem_info[1])
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._used = 0
        self._zeroed: list[tuple[int, int]] = []
        self._resident = True
        self._kept = False
        self._host: np.ndarray | None = None  # stays between cycles, since pinning takes 0.4 s a GiB
        self._free = weakref.finalize(self, self._range.free, activate)
        self._free.atexit = False

    @property
    def nbytes(self) -> int:
        return round_up(self._used, self._range.page)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if not self._resident:
            raise RuntimeError("cannot allocate from an arena that is released or closed")
        start, nbytes = round_up(self._used, ALIGNMENT), math.prod(shape) * np.dtype(dtype).itemsize
        self._range.map(start + nbytes)
        self._used = start + nbytes
        memory = cupy.cuda.UnownedMemory(self._range.base + start, nbytes, self, self._index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        self._zeroed.append((array.data.ptr, array.nbytes))
        self._zero(self._zeroed[-1:])
        return array

    def release(self, *, keep: bool) -> None:
        if not keep:
            self._kept, self._host = False, None
        if not self._resident:
            return
        if keep and self._used:
            if self._host is None or self._host.nbytes != self._used:
                self._host = pinned((self._used,), np.uint8)
            self._transfer(self._host.ctypes.data, self._range.base)
            self._kept = True
        self._range.unmap()
        self._resident = False

    def restore(self) -> None:
        if self._resident or not self._free.alive:
            return
        self._range.map(self._used)
        if self._kept and self._host is not None:
            self._transfer(self._range.base, self._host.ctypes.data)
        else:
            self._zero(self._zeroed)
        self._resident, self._kept = True, False

    def close(self) -> None:
        self._resident, self._host = False, None
        self._free()

    def _zero(self, spans: list[tuple[int, int]]) -> None:
        for address, nbytes in spans:
            call(driver.cuMemsetD8Async, address, 0, nbytes, self._stream.ptr)
        self._stream.synchronize()

    def _transfer(self, target: int, source: int) -> None:
        call(driver.cuMemcpyAsync, target, source, self._used, self._stream.ptr)
        self._stream.synchronize()
