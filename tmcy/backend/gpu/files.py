"""Reads files into GPU memory.

One thread copies out of the page cache at a tenth of the speed of the bus. So many threads each read
a piece into a pinned buffer of their own and send it on.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import cupy
import numpy as np
from cuda.bindings import driver

from tmcy.backend.gpu.calls import call
from tmcy.backend.gpu.memory import pinned
from tmcy.backend.interface import Extent

PIECE_BYTES = 8 << 20
MAX_THREADS = 16


def read_files(
    extents: Sequence[Extent], activate: Callable[[], AbstractContextManager[object]], on_read: Callable[[int], None]
) -> None:
    pieces = deque(
        (extent.path, extent.offset + start, extent.out.data.ptr + start, min(PIECE_BYTES, extent.out.nbytes - start))
        for extent in extents
        for start in range(0, extent.out.nbytes, PIECE_BYTES)
    )
    if not pieces:
        return
    threads = min(MAX_THREADS, len(os.sched_getaffinity(0)), len(pieces))
    buffers = pinned((threads, max(piece[3] for piece in pieces)), np.uint8)

    def work(buffer: np.ndarray) -> None:
        with activate(), suppress(IndexError):  # which ends the pieces
            stream = cupy.cuda.Stream(non_blocking=True)
            while True:
                path, offset, target, nbytes = pieces.popleft()
                _read(path, offset, buffer[:nbytes])
                call(driver.cuMemcpyAsync, target, buffer.ctypes.data, nbytes, stream.ptr)
                stream.synchronize()
                on_read(nbytes)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, buffers))


def _read(path: Path, offset: int, buffer: np.ndarray) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(buffer.data) != buffer.nbytes:
            raise OSError(f"{path} ends before byte {offset + buffer.nbytes}")
