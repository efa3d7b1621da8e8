"""Launches cuda/lora.cu."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.gemm import SplitNorm
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array
from tmcy.backend.lora import WINDOW_ROWS, LoraMatrices, LoraShapes
from tmcy.backend.rounding import ceil_div, round_up

GROUP_TOKENS = 16
FEW_TOKENS = 512  # up to here the inputs are split, to fill the GPU. Our own GEMM takes no more
SPLITS = 8

_MATRICES = np.dtype([("addresses", np.uint64, 4), ("ranks", np.int32), ("width", np.int32)])
_GROUP_INTS, _MEMBER_INTS = 18, 6


class Adapter(NamedTuple):
    """`ptr` is the address of `directory`, which has a `LoraMatrices` record for each site."""

    directory: Array
    ptr: int


class LoraAddend(NamedTuple):
    """What `GemmDispatch` takes as an addend."""

    ops: CudaLoraOps
    site: int

    def write(self, x: Array, outputs: int, *, ends: SplitNorm | None = None, out: Array | None = None) -> Array:
        """Compute it into `out`, or for at most `FEW_TOKENS`, into scratch memory. `ends` is as in `Gemm`."""
        return self.ops.write(self.site, x, outputs, ends, out)


class CudaLoraOps:
    def __init__(self, device: Device, launcher: Launcher, shapes: LoraShapes, arena: Arena) -> None:
        self._device, self._shapes, self._multiprocessors = device, shapes, launcher.multiprocessors
        self._group, self._shrink, self._expand = (
            launcher.kernel(variants.lora(shapes.dtype), name) for name in ("group_tokens", "shrink", "expand")
        )
        few, rows = min(shapes.max_tokens, FEW_TOKENS), shapes.slots + 1
        self.slot_adapters = arena.zeros((shapes.slots,), np.int64)
        self._members = arena.empty((rows, _MEMBER_INTS), np.int32)
        self._groups = arena.empty((rows + shapes.max_tokens // GROUP_TOKENS, _GROUP_INTS), np.int32)
        self._group_count = arena.empty((1,), np.int32)
        self._shrunk = arena.empty((max(SPLITS * few, shapes.max_tokens), shapes.max_ranks), np.float32)
        self._addend = arena.empty((few * round_up(shapes.max_outputs, 8),), shapes.dtype)

    def describe(self, matrices: Mapping[int, LoraMatrices], arena: Arena) -> Adapter:
        records = np.zeros(self._shapes.sites, _MATRICES)
        for site, each in matrices.items():
            addresses = [array.data.ptr for array in (each.a, each.b, each.scales, each.starts)]
            records[site] = addresses, len(each.a), each.b.shape[1]
        directory = arena.empty((records.nbytes // 4,), np.int32)
        self._device.copy(records.view(np.int32), out=directory)
        return Adapter(directory, directory.data.ptr)

    def group_tokens(self, rows: Array) -> None:
        self._group(
            (1,),
            min(1024, round_up(len(rows), 32)),
            overlap=False,
            rows=rows,
            slot_adapters=self.slot_adapters,
            members=self._members,
            groups=self._groups,
            group_count=self._group_count,
            row_count=len(rows),
        )

    def addend(self, site: int) -> LoraAddend:
        return LoraAddend(self, site)

    def write(self, site: int, x: Array, outputs: int, ends: SplitNorm | None, out: Array | None) -> Array:
        """With few tokens the grids leave room on each SM, for the GEMM that follows to fetch its weights."""
        tokens, few = len(x), len(x) <= FEW_TOKENS
        if out is None:
            out = self._addend[: tokens * round_up(outputs, 8)].reshape(tokens, round_up(outputs, 8))
        projection: dict[str, Any] = {
            "groups": self._groups,
            "group_count": self._group_count,
            "shrunk": self._shrunk,
            "site": site,
            "splits": SPLITS if few else 1,
            "tokens": tokens,
            "max_ranks": self._shapes.max_ranks,
        }
        self._shrink(
            (min(tokens * 4 * SPLITS, 2 * self._multiprocessors),),
            256,
            x=x,
            squares=ends and ends.squares,
            square_count=ends.count if ends else 0,
            square_stride=ends.squares.shape[1] if ends else 0,
            depth=x.shape[1],
            **projection,
        )
        is_float = out.dtype == np.float32
        self._expand(
            (min(tokens * ceil_div(outputs, 4 * WINDOW_ROWS), (2 if few else 4) * self._multiprocessors),),
            128,
            halves=None if is_float else out,
            floats=out if is_float else None,
            outputs=outputs,
            stride=out.shape[1],
            **projection,
        )
        return out
