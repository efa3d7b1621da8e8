"""`Collectives` on CuPy's NCCL."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy
import numpy as np

from cuda import pathfinder
from tmcy.backend.collectives import Group
from tmcy.backend.gpu import arrays
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.runtime.cuda_driver import count_communicators
from tmcy.runtime.launch import Launch

# ncclRedOp_t and ncclDataType_t.
_SUM = 0
_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}


class NcclCollectives:
    """All the ranks of `group` make theirs at the same time, each on its own GPU.

    Args:
        gather_shape: of the largest `out` that `all_gather` will be given.
    """

    def __init__(self, launcher: Launcher, group: Group, arena: Arena, gather_shape: tuple[int, int]) -> None:
        nccl = _import_nccl()
        self._launcher, self._group = launcher, group
        self._gathered = arena.empty((math.prod(gather_shape),), np.float32)
        self._lock = threading.Lock()
        self._aborted = False
        identity = group.all_gather(nccl.get_unique_id() if group.rank == 0 else None)[0]
        self._comm = nccl.NcclCommunicator(group.n_ranks, identity, group.rank)
        count_communicators(+1)
        weakref.finalize(self, count_communicators, -1)
        self._connect()

    def all_reduce(self, x: Array) -> None:
        address, count, kind = _address(x), x.size, _TYPES[x.dtype.name]
        self._enqueue(lambda stream: self._comm.allReduce(address, address, count, kind, _SUM, stream))

    def all_gather(self, x: Array, *, out: Array) -> None:
        (rows, width), ranks = x.shape, self._group.n_ranks
        if x.dtype != np.float32 or out.shape != (rows, ranks * width) or out.size > self._gathered.size:
            raise ValueError(f"cannot gather {ranks} {x.dtype} arrays of shape {x.shape} into {out.shape}")
        by_rank = self._gathered[: out.size].reshape(ranks, rows, width)
        source, target, count = _address(x), _address(by_rank), x.size
        self._enqueue(lambda stream: self._comm.allGather(source, target, count, _TYPES["float32"], stream))
        arrays.convert(self._launcher, by_rank.transpose(1, 0, 2), out.reshape(rows, ranks, width))

    def abort(self) -> None:
        held = self._lock.acquire(timeout=1)  # a call that is stuck inside NCCL needs the abort to come out
        is_first, self._aborted = not self._aborted, True
        if held:
            self._lock.release()
        if is_first:  # NCCL stops its kernels at once, but returns only when the graphs that use it are gone
            threading.Thread(target=self._comm.abort, name="nccl-abort", daemon=True).start()

    def close(self) -> None:
        if not self._aborted:
            self._comm.destroy()

    def _connect(self) -> None:
        """NCCL sets up each algorithm at its first use, and takes memory then. Let that be before the KV cache."""
        size = 64
        while size * self._group.n_ranks <= self._gathered.size:
            self.all_reduce(self._gathered[:size])
            part = self._gathered[self._group.rank * size :][:size]  # NCCL's own layout for a gather in place
            self._comm.allGather(_address(part), _address(self._gathered), size, _TYPES["float32"], _stream().ptr)
            size *= 16
        _stream().synchronize()

    def _enqueue(self, call: Callable[[int], None]) -> None:
        def submit(stream: int) -> None:
            with self._lock:
                if self._aborted:
                    raise RuntimeError("the collectives have been aborted")
                call(stream)
            # A peer that has failed must be noticed here, before a later launch waits for this kernel.
            self._group.all_gather(None)

        self._launcher.enqueue(_Call(submit))


class _Call(Launch):
    def __init__(self, call: Callable[[int], None]) -> None:
        self._call = call

    def submit(self, stream: int) -> None:
        self._call(stream)


def _import_nccl() -> Any:
    # By default NCCL maps the buffers of a captured collective into its peers, once and for good. A wake
    # gives those addresses new pages, and the peers would go on using the old ones. NCCL reads this at its
    # first captured collective.
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
    with suppress(RuntimeError):  # not in a wheel; CuPy may still find the system's
        pathfinder.load_nvidia_dynamic_lib("nccl")
    from cupy.cuda import nccl

    if not nccl.available:
        major = cupy.cuda.runtime.runtimeGetVersion() // 1000
        raise RuntimeError(f"tp above 1 needs NCCL; run: pip install nvidia-nccl-cu{major}")
    return nccl


def _stream() -> Any:
    return cupy.cuda.get_current_stream()


def _address(array: Array) -> int:
    if not array.flags.c_contiguous:
        raise TypeError("the arrays of a collective must be contiguous")
    return array.data.ptr
