"""Launches cuda/gemm/: products with few tokens, and their fused epilogues."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.tensor_map import tensor_map
from tmcy.backend.gpu.tiling import HOPPER_TOKEN_TILES, Tiling, hopper_tiling, portable_tiling
from tmcy.backend.interface import Linear, Norm
from tmcy.backend.layouts import Array

PORTABLE_WARPS = 4


class Mode(IntEnum):
    STORE = 0
    STORE_FLOAT = 1
    GATE = 2
    ADD = 3


@dataclass
class SplitNorm:
    """A norm that one GEMM begins and the next ends; cuda/gemm/epilogue.cuh explains how."""

    norm: Norm
    scaled: Array  # γ ⊙ x
    squares: Array  # float32 [tokens, at least `count`]
    count: int = 0  # set by the GEMM that begins it


class Gemm:
    """Our own kernels, for up to `max_tokens` tokens. Beyond that, arithmetic dominates and cuBLASLt wins."""

    def __init__(self, launcher: Launcher, dtype: np.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype
        self._hopper = launcher.target.hopper
        self.max_tokens = HOPPER_TOKEN_TILES[-1] if self._hopper else 64

    def tiling(self, tokens: int, height: int, depth: int) -> Tiling:
        if self._hopper:
            return hopper_tiling(tokens, height, depth, self._launcher.multiprocessors)
        return portable_tiling(tokens)

    def variants(self, matrices: Iterable[tuple[int, int]], max_tokens: int) -> set[Variant]:
        """What weight matrices of these shapes need."""
        counts = range(8, min(max_tokens, self.max_tokens) + 8, 8)
        return {self._variant(self.tiling(tokens, *shape)) for shape in matrices for tokens in counts}

    def _variant(self, tiling: Tiling) -> Variant:
        return variants.gemm(self._launcher.target, self._dtype, tiling.tokens, tiling.rows, tiling.slabs)

    def __call__(
        self,
        mode: Mode,
        x: Array,
        linear: Linear,
        out: Array,
        *,
        ends: SplitNorm | None = None,
        begins: SplitNorm | None = None,
    ) -> None:
        """With `ends`, x is that norm's `scaled`. With `begins`, the mode is ADD."""
        height, depth = linear.weight.shape
        tokens, halves = len(x), 2 if mode is Mode.GATE else 1
        tiling = self.tiling(tokens, height, depth)
        row_tiles = -(-height // tiling.rows)
        grid = (tiling.splits * tiling.sharers, -(-tokens // tiling.tokens), -(-row_tiles // tiling.sharers))
        split_norm = ends or begins
        if begins:
            begins.count = row_tiles
        epilogue = {
            "out": out,
            "bias": linear.bias,
            "squares": ends and ends.squares,
            "next_gamma": begins and begins.norm.weight,
            "next_input": begins and begins.scaled,
            "next_squares": begins and begins.squares,
            "mode": mode,
            "tokens": tokens,
            "outputs": height // halves,
            "depth": depth,
            "out_stride": out.shape[1],
            "square_count": ends.count if ends else 0,
            "square_stride": split_norm.squares.shape[1] if split_norm else 0,
            "eps": ends.norm.eps if ends else 0.0,
        }
        kernel = self._launcher.kernel(self._variant(tiling), "gemm")
        if not self._hopper:
            shared_bytes = tiling.shared_bytes(PORTABLE_WARPS)
            kernel(grid, PORTABLE_WARPS * 32, shared_bytes=shared_bytes, weights=linear.weight, inputs=x, **epilogue)
            return
        kernel(
            grid,
            2 * tiling.rows + 64,
            shared_bytes=tiling.shared_bytes(1),
            cluster=grid[0],
            weights=tensor_map(linear.weight, rows=tiling.rows, slabs=tiling.slabs, halves=halves),
            inputs=tensor_map(x, rows=tiling.tokens, slabs=tiling.slabs),
            stages=tiling.stages,
            splits=tiling.splits,
            sharers=tiling.sharers,
            **epilogue,
        )
