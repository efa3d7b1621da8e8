"""Launches cuda/gemm/: products with few tokens, or few to an expert, and their fused epilogues."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.kernel_format import STRIP, KernelFormat
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.persistent_tiling import PersistentTiling, persistent_tiling
from tmcy.backend.gpu.portable_tiling import MAX_TILE_SUMS, PORTABLE_BLOCK_MS, SPLIT_BLOCKS, Card, portable_tiling
from tmcy.backend.gpu.quantized import format_of, scale_fields
from tmcy.backend.gpu.slabs import SLAB_ROW_BYTES
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, GemmProblem, Tiling, covering, hopper_block_ms, hopper_tiling
from tmcy.backend.gpu.tma import paired_map, run_map, tile_map, token_map
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Activation, Linear, MatrixShape, Norm
from tmcy.backend.quantized import Quantized
from tmcy.backend.rounding import ceil_div


class Mode(IntEnum):
    STORE = 0
    STORE_FLOAT = 1
    GATE = 2
    ADD = 3


@dataclass
class SplitNorm:
    """A norm that one GEMM begins and the next ends; cuda/gemm/epilogue.cuh explains how."""

    norm: Norm
    scaled: Array  # c γ ⊙ x
    squares: Array  # float32 [tokens, at least `count`]
    count: int = 0  # set by the GEMM that begins it


@dataclass(frozen=True)
class Queues:
    """Tokens sorted by expert, in the tiles that a kernel has listed. `fresh` if that is the kernel just before."""

    tiles: Array
    block_m: int
    experts: int
    busy_experts: int  # an estimate
    fresh: bool


class PendingAddend(NamedTuple):
    """The kernels just before a GEMM write `values`. They raise `progress` to `number` once its x is ready."""

    values: Array
    progress: Array
    number: int


class GemmPlan(NamedTuple):
    tiling: Tiling
    variant: Variant


class TokenLimits(NamedTuple):
    """The most tokens for our GEMM, by the weights' format.

    Beyond them arithmetic dominates and cuBLASLt wins, even where quantised weights must first be expanded for it.
    """

    plain: int
    fp8: int
    four_bits: int
    fp8_cores: int = 96  # in place of `fp8`, where cuBLASLt can use FP8 tensor cores
    narrow: int = 4  # up to this many, a router's product is left to cuda/rowwise.cu

    def of(self, format: KernelFormat) -> int:
        return self.plain if format.bits == 16 else self.fp8 if format.bits == 8 else self.four_bits


class Gemm:
    """Our own kernels."""

    def __init__(self, launcher: Launcher, dtype: np.dtype, arena: Arena) -> None:
        self._launcher, self._dtype = launcher, dtype
        self._hopper = launcher.target.hopper
        self._card = Card(launcher.multiprocessors, launcher.shared_bytes_per_multiprocessor)
        self._variants: dict[tuple[Tiling, Activation], Variant] = {}
        if not self._hopper:
            blocks = SPLIT_BLOCKS * launcher.multiprocessors
            self._split_sums = arena.empty((blocks * MAX_TILE_SUMS,), np.float32)
            self._arrivals = arena.zeros((blocks,), np.int32)

    def limits(self, max_tokens: int) -> TokenLimits:
        return TokenLimits(256, 256, 512) if self._hopper else TokenLimits(64, 256, 256)

    def square_width(self, tiling: Tiling) -> int:
        """The outputs that each of a norm's sums of squares covers."""
        return tiling.block_n

    def block_ms(self, format: KernelFormat) -> tuple[int, ...]:
        return hopper_block_ms(format) if self._hopper else PORTABLE_BLOCK_MS

    def tiling(self, problem: GemmProblem) -> Tiling:
        """Token counts are rounded up to a few, so that there are few kernels to compile."""
        counts = (*HOPPER_BLOCK_MS, 384, 512)
        problem = problem._replace(m=covering(counts, problem.m))
        if self._hopper:
            return hopper_tiling(problem, self._card.multiprocessors)
        return portable_tiling(problem, self._card)

    def persistent_tiling(self, tokens: int, matrix: MatrixShape) -> PersistentTiling | None:
        """None unless the persistent kernel is the best for this gating, or without an activation, these logits."""
        if not self._hopper:
            return None
        return persistent_tiling(tokens, matrix.outputs, matrix.activation, self._card.multiprocessors)

    def plan(self, problem: GemmProblem, activation: Activation) -> GemmPlan:
        tiling = self.tiling(problem)
        variant = self._variants.get((tiling, activation))
        if variant is None:
            variant = variants.gemm(self._launcher.target, self._dtype, tiling, activation)
            self._variants[tiling, activation] = variant
        return GemmPlan(tiling, variant)

    def __call__(
        self,
        mode: Mode,
        x: Array,
        linear: Linear,
        out: Array,
        *,
        activation: Activation = Activation.SILU,
        scale: float = 1.0,
        addend: PendingAddend | None = None,
        ends: SplitNorm | None = None,
        begins: SplitNorm | None = None,
        queues: Queues | None = None,
    ) -> None:
        """With `ends`, x is that norm's `scaled`. `activation` is for GATE; `scale` and `begins` are for ADD."""
        weight, experts = linear.weight, queues.experts if queues else 1
        height, depth = weight.shape[0] // experts, weight.shape[1]
        format, halves = KernelFormat.of(format_of(weight)), 2 if mode is Mode.GATE else 1
        if queues:
            problem = GemmProblem(queues.block_m, height, depth, format, queues.busy_experts)
        else:
            problem = GemmProblem(len(x), height, depth, format)
        tiling, variant = self.plan(problem, activation)
        kernel = self._launcher.kernel(variants.with_addend(variant) if addend else variant, "gemm")
        row_tiles = ceil_div(height, tiling.block_n)
        token_tiles = len(queues.tiles) if queues else ceil_div(len(x), tiling.block_m)
        if begins:
            begins.count = ceil_div(height, self.square_width(tiling))
        fields: dict[str, Any] = scale_fields(weight) | {"token_tiles": queues and queues.tiles}
        fields |= _epilogue_fields(mode, x, linear.bias, out, height // halves, scale, addend, ends, begins)
        matrix = weight.arrays[0] if isinstance(weight, Quantized) else weight
        if not self._hopper:
            fields |= {"weights": matrix, "inputs": x, "split_sums": self._split_sums, "arrivals": self._arrivals}
            kernel(
                (row_tiles, token_tiles, tiling.splits), tiling.threads, shared_bytes=tiling.shared_bytes(), **fields
            )
            return
        cluster = tiling.splits * tiling.sharers
        kernel(
            (cluster, ceil_div(row_tiles, tiling.sharers), token_tiles),
            tiling.threads,
            shared_bytes=tiling.shared_bytes(),
            cluster=cluster,
            weights=_weight_map(matrix, tiling, experts * halves, halves),
            inputs=token_map(x, rows=tiling.block_m, slabs=tiling.slabs),
            stages=tiling.stages,
            splits=tiling.splits,
            sharers=tiling.sharers,
            progress=addend and addend.progress,
            awaited_progress=addend.number if addend else 0,
            await_tiles=bool(queues and queues.fresh),
            **fields,
        )

    def run_persistent(
        self,
        tiling: PersistentTiling,
        x: Array,
        linear: Linear,
        out: Array,
        *,
        ends: SplitNorm | None,
        fresh_weights: bool,
    ) -> None:
        """A gating if the tiling has an activation, and otherwise logits. The weights have 16 bits.

        The kernel fetches them while the one before it runs, unless that one writes them: `fresh_weights`.
        """
        weight: Array = linear.weight
        if tiling.activation is None:
            mode, outputs = Mode.STORE_FLOAT, len(weight)
            weights = tile_map(weight, rows=tiling.block_n, slabs=1, parts=1, box_parts=1)
        else:
            mode, outputs, weights = Mode.GATE, len(weight) // 2, paired_map(weight, rows=tiling.block_n)
        self._launcher.kernel(variants.persistent_gemm(self._dtype, tiling), "gemm")(
            (2, tiling.clusters),
            tiling.threads,
            shared_bytes=tiling.shared_bytes,
            cluster=2,
            overlap=not fresh_weights,
            weights=weights,
            inputs=token_map(x, rows=tiling.block_m, slabs=1),
            **_epilogue_fields(mode, x, linear.bias, out, outputs, ends=ends),
        )


def _epilogue_fields(
    mode: Mode,
    x: Array,
    bias: Array | None,
    out: Array,
    outputs: int,
    scale: float = 1.0,
    addend: PendingAddend | None = None,
    ends: SplitNorm | None = None,
    begins: SplitNorm | None = None,
) -> dict[str, Any]:
    split_norm = ends or begins
    return {
        "out": out,
        "bias": bias,
        "addend": addend and addend.values,
        "squares": ends and ends.squares,
        "next_gamma": begins and begins.norm.weight,
        "next_input": begins and begins.scaled,
        "next_squares": begins and begins.squares,
        "mode": mode,
        "tokens": len(x),
        "outputs": outputs,
        "depth": x.shape[1],
        "out_stride": out.shape[1],
        "addend_stride": addend.values.shape[1] if addend else 0,
        "square_count": ends.count if ends else 0,
        "square_stride": split_norm.squares.shape[1] if split_norm else 0,
        "next_eps": begins.norm.eps if begins else 0.0,
        "next_offset": begins.norm.offset if begins else 0.0,
        "branch_scale": scale,
    }


def _weight_map(matrix: Array, tiling: Tiling, parts: int, halves: int) -> bytes:
    """To the copy engine a slab is 128 bytes, whatever they hold."""
    format = tiling.format
    if format.bits == 4:
        lines = tiling.slabs * format.record_bytes // SLAB_ROW_BYTES
        return run_map(matrix, rows=tiling.block_n // (2 * STRIP), slabs=lines, parts=parts, box_parts=halves)
    return tile_map(matrix, rows=tiling.block_n, slabs=tiling.slabs * format.bits // 16, parts=parts, box_parts=halves)
