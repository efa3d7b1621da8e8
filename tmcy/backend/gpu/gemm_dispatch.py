"""Gives each dense product to one of our GEMMs or to cuBLASLt, and fuses what that choice allows."""

from __future__ import annotations

import numpy as np

from tmcy.backend.gpu import quantized, variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.cublaslt import CublasLt
from tmcy.backend.gpu.gemm import Gemm, Mode, SplitNorm
from tmcy.backend.gpu.kernel_format import UNIT, KernelFormat
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.lora import LoraAddend
from tmcy.backend.gpu.persistent_tiling import PersistentTiling
from tmcy.backend.gpu.rowwise import Fp8Rows, Rowwise
from tmcy.backend.gpu.tiling import GemmProblem
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import (
    Activation,
    AddResidual,
    Epilogue,
    Gate,
    Gated,
    GemmShapes,
    Linear,
    MatrixShape,
    Normed,
    NormedSum,
    Operand,
    Store,
)
from tmcy.backend.quantized import Fp8, Int4, Quantized
from tmcy.backend.rounding import ceil_div

MAX_NARROW_OUTPUTS = 520  # 512 experts and a shared one


class GemmDispatch:
    """`Normed.partial` is a `SplitNorm`, or the finished rows. Either lies in `normed`.

    The other scratch arrays hold nothing from one call to the next.

    Attributes:
        normed: [max_tokens, hidden], which only `AddResidual` epilogues write.
        own_gemm_limit: the most tokens for which our GEMM takes 16-bit weights.
    """

    def __init__(self, launcher: Launcher, gemm: Gemm, shapes: GemmShapes, arena: Arena, max_tokens: int) -> None:
        self._launcher, self._shapes, self._dtype, self._max_tokens = launcher, shapes, shapes.dtype, max_tokens
        self.gemm, self.rowwise, self._limits = gemm, Rowwise(launcher, shapes.dtype), gemm.limits(max_tokens)
        self.own_gemm_limit = self._limits.plain
        self.normed = arena.empty((max_tokens, shapes.hidden), shapes.dtype)
        self._squares = arena.empty((max(self._limits), ceil_div(shapes.hidden, 128) * 4), np.float32)

        inputs = max_tokens * max(matrix.inputs for matrix in shapes.matrices)
        self._inputs = arena.empty((inputs,), shapes.dtype)
        packed = [matrix for matrix in shapes.matrices if matrix.format]
        if any(isinstance(matrix.format, Int4) and matrix.format.reordered for matrix in packed):
            self._arranged = arena.empty((inputs,), shapes.dtype)
        fp8 = launcher.target.hopper and any(isinstance(matrix.format, Fp8) for matrix in packed)
        self._fp8_cores = False
        if max_tokens <= (self._limits.fp8_cores if fp8 else self.own_gemm_limit):
            return
        self._cublas = CublasLt(launcher, arena, max(matrix.outputs for matrix in shapes.matrices))
        self._fp8_cores = fp8 and self._cublas.has_block_scales
        if packed:
            self._expanded = arena.empty((max(matrix.outputs * matrix.inputs for matrix in packed),), shapes.dtype)
        if self._fp8_cores:
            self._fp8 = Fp8Rows(arena.empty((inputs,), np.uint8), arena.empty((inputs // UNIT,), np.float32))

    def variants(self) -> set[Variant]:
        """The kernels that this model's dense products can need."""
        found = {self.rowwise.variant}
        for matrix in self._shapes.matrices:
            format, activation = KernelFormat.of(matrix.format), matrix.activation or Activation.SILU
            counts = range(8, min(self._max_tokens, self._limits.of(format)) + 8, 8)
            found |= {self.gemm.plan(GemmProblem(m, *matrix[:2], format), activation).variant for m in counts}
            if matrix.format:
                found.add(variants.packing(self._dtype, format))
            tilings = (self._persistent_tiling(m, matrix) for m in range(32, self._max_tokens + 32, 32))
            found |= {variants.persistent_gemm(self._dtype, tiling) for tiling in tilings if tiling}
        return found

    def _takes_fp8_cores(self, tokens: int, matrix: MatrixShape) -> bool:
        suits = isinstance(matrix.format, Fp8) and matrix.inputs % UNIT == 0
        return self._fp8_cores and suits and tokens > self._limits.fp8_cores

    def _is_narrow(self, tokens: int, matrix: MatrixShape) -> bool:
        """A router's product is so small that the kernel which has to norm its input can do it too."""
        few = tokens <= self._limits.narrow and matrix.outputs <= MAX_NARROW_OUTPUTS
        return few and matrix.gives_logits and not matrix.format

    def _persistent_tiling(self, tokens: int, matrix: MatrixShape) -> PersistentTiling | None:
        """That kernel takes quantised weights only where they would be expanded for cuBLASLt."""
        stays_packed = matrix.format and tokens <= self._limits.of(KernelFormat.of(matrix.format))
        if stays_packed or self._takes_fp8_cores(tokens, matrix):
            return None
        if matrix.activation is None and not matrix.gives_logits:
            return None
        return self.gemm.persistent_tiling(tokens, matrix)

    def project(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: LoraAddend | None = None) -> Operand:
        rows = x.array if isinstance(x, (Normed, Gated)) else x
        tokens, format = len(rows), quantized.format_of(linear.weight)
        out, activation = (epilogue.memory, epilogue.activation) if isinstance(epilogue, Gate) else (epilogue[0], None)
        outputs, inputs = linear.weight.shape
        matrix = MatrixShape(outputs, inputs, format, activation, gives_logits=out.dtype == np.float32)
        fp8_cores = self._takes_fp8_cores(tokens, matrix) and (linear.bias is None or out.dtype == self._dtype)
        own_gemm = not fp8_cores and tokens <= self._limits.of(KernelFormat.of(format))
        self._check(x, rows, linear.weight, out)
        if isinstance(epilogue, AddResidual):
            if isinstance(x, Normed):  # its partial result lies where this epilogue writes
                x = Normed(x.array, x.norm)
            needs_rows = epilogue.post_norm or epilogue.stream_scale is not None
            if needs_rows or (not own_gemm and (epilogue.scale != 1 or addend)):
                return self.add_residual(self.project(x, linear, Store(self.normed[:tokens]), addend), epilogue)
        if not addend and isinstance(x, Normed) and x.partial is None and self._is_narrow(tokens, matrix):
            self.rowwise.narrow_product(x, linear, out)
            return out
        if not addend and (tiling := self._persistent_tiling(tokens, matrix)):
            return self._on_persistent_gemm(x, linear, out if activation is None else _gated_rows(out), tiling)
        if own_gemm:
            return self._on_own_gemm(x, linear, epilogue, addend)

        add = isinstance(epilogue, AddResidual)
        if addend:  # it goes there first, and the product is added to it
            x, add = self._evaluate(x), True
            addend.write(x, outputs, out=out)
        (self._on_fp8_cores if fp8_cores else self._on_plain_weights)(x, linear, out, add)
        if isinstance(epilogue, Gate):
            return Gated(out, epilogue.activation)
        return Normed(out, epilogue.norm) if isinstance(epilogue, AddResidual) and epilogue.norm else out

    def add_residual(self, y: Array | NormedSum, epilogue: AddResidual) -> Operand:
        """It finishes the norm too, unless the next product is likely to want that in FP8."""
        tokens = len(epilogue.stream)
        finishes = epilogue.norm and not (self._fp8_cores and tokens > self._limits.fp8_cores)
        normed = self.normed[:tokens] if finishes else None
        self.rowwise.add_residual(y, epilogue, normed)
        return Normed(epilogue.stream, epilogue.norm, normed) if epilogue.norm else epilogue.stream

    def _check(self, x: Operand, rows: Array, weight: Array | Quantized, out: Array) -> None:
        """Neither the copy engine nor cuBLASLt checks what it is given."""
        inputs = [rows] if isinstance(weight, Quantized) else [rows, weight]
        for array in inputs:
            if array.dtype != self._dtype:
                raise TypeError(f"a {self._dtype} model cannot multiply an array of {array.dtype}")
        if out.dtype not in (self._dtype, np.float32) or not all(array.flags.c_contiguous for array in (*inputs, out)):
            raise TypeError(f"the arrays of a product must be contiguous, and the result {self._dtype} or float32")
        width = x.width if isinstance(x, Gated) else rows.shape[1]
        if width != weight.shape[1] or len(rows) != len(out) or out.shape[1] % 8:
            raise ValueError(f"cannot multiply {rows.shape} by {weight.shape} transposed into {out.shape}")

    def _on_own_gemm(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: LoraAddend | None) -> Operand:
        ends = _split_norm(x)
        inputs = ends.scaled if ends else self._evaluate(x)
        rows = self._arrange(inputs, linear)
        added = addend.write(inputs, linear.weight.shape[0], ends=ends) if addend else None
        if isinstance(epilogue, Store):
            mode = Mode.STORE if epilogue.out.dtype == self._dtype else Mode.STORE_FLOAT
            self.gemm(mode, rows, linear, epilogue.out, addend=added, ends=ends)
            return epilogue.out
        if isinstance(epilogue, Gate):
            out = _gated_rows(epilogue.memory)
            self.gemm(Mode.GATE, rows, linear, out, activation=epilogue.activation, addend=added, ends=ends)
            return out
        stream, norm = epilogue.stream, epilogue.norm
        begins = SplitNorm(norm, self.normed[: len(rows)], self._squares) if norm and norm.weight is not None else None
        self.gemm(Mode.ADD, rows, linear, stream, addend=added, begins=begins, scale=epilogue.scale)
        return Normed(stream, norm, begins) if norm else stream

    def _on_persistent_gemm(self, x: Operand, linear: Linear, out: Array, tiling: PersistentTiling) -> Array:
        ends = _split_norm(x)
        rows = self._arrange(ends.scaled if ends else self._evaluate(x), linear)
        plain = self._in_16_bits(linear)
        self.gemm.run_persistent(tiling, rows, plain, out, ends=ends, fresh_weights=plain is not linear)
        return out

    def _on_fp8_cores(self, x: Operand, linear: Linear, out: Array, add: bool) -> None:
        """cuBLASLt takes FP8 tokens four at a time. The few left over stay in 16 bits."""
        count, width = len(out) // 4 * 4, linear.weight.shape[1]
        fp8 = Fp8Rows(_shaped(self._fp8.codes, count, width), _shaped(self._fp8.scales, width // UNIT, count))
        rows = self._evaluate(x, fp8)
        self._cublas(fp8, linear, out[:count], add=add)
        if count < len(out):
            mode = Mode.ADD if add else Mode.STORE if out.dtype == self._dtype else Mode.STORE_FLOAT
            self.gemm(mode, rows[count:], linear, out[count:])

    def _on_plain_weights(self, x: Operand, linear: Linear, out: Array, add: bool) -> None:
        self._cublas(self._arrange(self._evaluate(x), linear), self._in_16_bits(linear), out, add=add)

    def _in_16_bits(self, linear: Linear) -> Linear:
        """Quantised weights are expanded to scratch memory."""
        if not isinstance(linear.weight, Quantized):
            return linear
        quantized.expand(self._launcher, linear.weight, weight := _shaped(self._expanded, *linear.weight.shape))
        return Linear(weight, linear.bias)

    def _evaluate(self, x: Operand, fp8: Fp8Rows | None = None) -> Array:
        """The operand as an array. With `fp8`, its first rows go there instead."""
        if isinstance(x, Normed):
            if x.partial is not None and not isinstance(x.partial, SplitNorm) and fp8 is None:
                return x.partial
            self.rowwise.normalize(x.array, x.norm, out := _shaped(self._inputs, *x.array.shape), fp8)
            return out
        if isinstance(x, Gated):
            self.rowwise.gate(x, out := _shaped(self._inputs, len(x.array), x.width), fp8)
            return out
        if fp8:
            self.rowwise.arrange(x, None, x[: len(fp8.codes)], fp8)
        return x

    def _arrange(self, x: Array, linear: Linear) -> Array:
        """The inputs in the order that the weights are stored in."""
        order = quantized.order_of(linear.weight)
        if order is None:
            return x
        self.rowwise.arrange(x, order, arranged := _shaped(self._arranged, *x.shape))
        return arranged


def _split_norm(x: Operand) -> SplitNorm | None:
    return x.partial if isinstance(x, Normed) and isinstance(x.partial, SplitNorm) else None


def _gated_rows(memory: Array) -> Array:
    """Where a finished gating lies in a `Gate`'s memory."""
    return memory.reshape(2 * len(memory), -1)[: len(memory)]


def _shaped(scratch: Array, rows: int, width: int) -> Array:
    return scratch[: rows * width].reshape(rows, width)
