"""Launches cuda/lora.cu."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.gemm import PendingAddend, SplitNorm
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena, Device
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import Array
from tmcy.backend.lora import WINDOW_ROWS, LoraMatrices, LoraShapes
from tmcy.backend.rounding import ceil_div, round_up

GROUP_TOKENS = 16
FEW_TOKENS = 512  # up to here the inputs are split, to fill the GPU. Our own GEMM takes no more
SPLITS = 8
THREADS = 128
SHRINK_BLOCKS, EXPAND_BLOCKS = 4, 3  # that an SM holds
BLOCKS_BESIDE_GEMM = 1

_MATRICES = np.dtype([("addresses", np.uint64, 4), ("ranks", np.int32), ("width", np.int32)])
_GROUP_INTS, _MEMBER_INTS = 18, 6


class Adapter(NamedTuple):
    """`ptr` is the address of `directory`, which has a `LoraMatrices` record for each site."""

    directory: Array
    ptr: int


class LoraAddend(NamedTuple):
    """What `GemmDispatch` and `CudaLatentOps` take as an addend."""

    ops: CudaLoraOps
    site: int

    def write(self, x: Array, outputs: int, *, ends: SplitNorm | None = None, out: Array = None) -> PendingAddend:
        """Compute it into `out`, or for at most `FEW_TOKENS`, into scratch memory. `ends` is as in `Gemm`."""
        return self.ops.write(self.site, x, outputs, ends, out)

    def add_by_head(self, x: Array, shape: LatentShape, *, to_latents: bool, out: Array) -> None:
        """For latent attention: from each head's query to the latents' space, or from there to its values."""
        self.ops.add_by_head(self.site, x, shape, to_latents, out)


class CudaLoraOps:
    def __init__(self, device: Device, launcher: Launcher, shapes: LoraShapes, arena: Arena) -> None:
        self._device, self._shapes, self._multiprocessors = device, shapes, launcher.multiprocessors
        launcher.load([variants.lora(shapes.dtype), *map(variants.with_addend, launcher.loaded)])
        self._group, self._shrink, self._expand, self._add_by_head = (
            launcher.kernel(variants.lora(shapes.dtype), name)
            for name in ("group_tokens", "shrink", "expand", "add_by_head")
        )
        few, rows = min(shapes.max_tokens, FEW_TOKENS), shapes.slots + 1
        self.slot_adapters = arena.zeros((shapes.slots,), np.int64)
        self._members = arena.empty((rows, _MEMBER_INTS), np.int32)
        self._groups = arena.empty((rows + shapes.max_tokens // GROUP_TOKENS, _GROUP_INTS), np.int32)
        self._group_count = arena.empty((1,), np.int32)
        self._progress, self._projections = arena.empty((1,), np.int32), 0  # of the step: begun, and launched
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
        self._projections = 0
        self._group(
            (1,),
            min(1024, round_up(len(rows), 32)),
            overlap=False,
            rows=rows,
            slot_adapters=self.slot_adapters,
            members=self._members,
            groups=self._groups,
            group_count=self._group_count,
            progress=self._progress,
            row_count=len(rows),
        )

    def addend(self, site: int) -> LoraAddend:
        return LoraAddend(self, site)

    def write(self, site: int, x: Array, outputs: int, ends: SplitNorm | None, out: Array | None) -> PendingAddend:
        """Ahead of our own GEMM the grids leave room on each SM, for it to run beside them."""
        tokens, few = len(x), len(x) <= FEW_TOKENS
        shrink_blocks = self._multiprocessors * (BLOCKS_BESIDE_GEMM if out is None else SHRINK_BLOCKS)
        expand_blocks = self._multiprocessors * (BLOCKS_BESIDE_GEMM if out is None else EXPAND_BLOCKS)
        shrinkers = min(shrink_blocks, tokens * 4 * SPLITS)
        self._projections += 1
        if out is None:
            out = self._addend[: tokens * round_up(outputs, 8)].reshape(tokens, round_up(outputs, 8))
        projection: dict[str, Any] = {
            "groups": self._groups,
            "group_count": self._group_count,
            "shrunk": self._shrunk,
            "site": site,
            "shrinkers": shrinkers,
            "max_splits": SPLITS if few else 1,
            "tokens": tokens,
            "max_ranks": self._shapes.max_ranks,
        }
        self._shrink(
            (1 + shrinkers,),
            THREADS,
            progress=self._progress,
            number=self._projections,
            x=x,
            squares=ends and ends.squares,
            square_count=ends.count if ends else 0,
            square_stride=ends.squares.shape[1] if ends else 0,
            depth=x.shape[1],
            **projection,
        )
        is_float = out.dtype == np.float32
        self._expand(
            (min(tokens * ceil_div(outputs, 4 * WINDOW_ROWS), expand_blocks),),
            THREADS,
            halves=None if is_float else out,
            floats=out if is_float else None,
            outputs=outputs,
            stride=out.shape[1],
            **projection,
        )
        return PendingAddend(out, self._progress, self._projections)

    def add_by_head(self, site: int, x: Array, shape: LatentShape, to_latents: bool, out: Array) -> None:
        self._add_by_head(
            (min(len(x), ceil_div(2 * self._multiprocessors, shape.heads)), shape.heads),
            512,
            groups=self._groups,
            group_count=self._group_count,
            x=x,
            out=out,
            site=site,
            x_width=x.shape[1] // shape.heads,
            out_width=out.shape[1] // shape.heads,
            latent_dim=shape.latent_dim,
            head_rows=shape.key_dim + shape.value_dim,
            first_row=0 if to_latents else shape.key_dim,
            row_count=shape.key_dim if to_latents else shape.value_dim,
            transposed=to_latents,
        )
