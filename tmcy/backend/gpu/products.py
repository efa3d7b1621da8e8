"""The dispatcher: gives each product to our GEMM or to cuBLASLt, and fuses what that choice allows."""

from __future__ import annotations

import numpy as np

from tmcy.backend.gpu import quantized, variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.cublaslt import CublasLt
from tmcy.backend.gpu.encoding import UNIT, Encoding
from tmcy.backend.gpu.gemm import Gemm, Mode, SplitNorm
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.rowwise import Coded, Rowwise
from tmcy.backend.gpu.tiling import Product
from tmcy.backend.interface import Arena, Linear, ModelShape, Norm
from tmcy.backend.layouts import Array
from tmcy.backend.quantized import Fp8, Int4, Quantized
from tmcy.backend.rounding import ceil_div

# The most tokens for our GEMM, by weight bits. Beyond them arithmetic dominates and cuBLASLt wins, even
# where quantised weights must first be expanded for it.
HOPPER_LIMITS = {16: 256, 8: 256, 4: 512}
PORTABLE_LIMITS = {16: 64, 8: 256, 4: 256}
FP8_CORE_LIMIT = 96  # beyond this, FP8 tensor cores beat expanding FP8 weights in registers


def layer_matrices(shape: ModelShape) -> list[tuple[int, int]]:
    """The heights and depths of a layer's dense matrices."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    ffn = [(2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)] if shape.intermediate else []
    return [(queries + 2 * keys, shape.hidden), (shape.hidden, queries), *ffn]


class Products:
    def __init__(self, launcher: Launcher, shape: ModelShape, arena: Arena, max_tokens: int) -> None:
        self._launcher, self._shape, self._dtype, self._max_tokens = launcher, shape, shape.dtype, max_tokens
        self._limits = HOPPER_LIMITS if launcher.target.hopper else PORTABLE_LIMITS
        self.gemm, self.rowwise = Gemm(launcher, shape.dtype), Rowwise(launcher, shape.dtype)
        self.normed = arena.empty((max_tokens, shape.hidden), shape.dtype)
        self._squares = arena.empty((max(self._limits.values()), ceil_div(shape.hidden, 128) * 4), np.float32)
        self._ready: tuple[int, int, Norm, SplitNorm | None] | None = None
        self._coded_for: Linear | None = None  # the product whose inputs a gate has left in `_coded`

        matrices = layer_matrices(shape)
        inputs = max_tokens * max(depth for _, depth in matrices)
        if any(isinstance(format, Int4) and format.reordered for format in shape.formats):
            self._arranged = arena.empty((inputs,), shape.dtype)
        fp8 = launcher.target.hopper and any(isinstance(format, Fp8) for format in shape.formats)
        self._fp8_cores = False
        if max_tokens <= (FP8_CORE_LIMIT if fp8 else self._limits[16]):
            return
        self._cublas = CublasLt(launcher, arena)
        self._gate_up = arena.empty((max_tokens * 2 * shape.intermediate,), shape.dtype)
        self._fp8_cores = fp8 and self._cublas.has_block_scales
        if shape.formats:
            self._expanded = arena.empty((max(height * depth for height, depth in matrices),), shape.dtype)
        if self._fp8_cores:
            self._coded = Coded(arena.empty((inputs,), np.uint8), arena.empty((inputs // UNIT,), np.float32))

    def variants(self) -> set[Variant]:
        """The kernels that this model's dense products can need."""
        shape, plain = self._shape, Encoding.of(None)
        encodings = {Encoding.of(format) for format in shape.formats}
        matrices = [(*matrix, encoding) for matrix in layer_matrices(shape) for encoding in encodings or {plain}]
        matrices += [(height, shape.hidden, plain) for height in (shape.vocab, shape.experts) if height]
        found = {self.rowwise.variant} | {variants.packing(self._dtype, encoding) for encoding in encodings}
        for height, depth, encoding in matrices:
            counts = range(8, min(self._max_tokens, self._limits[encoding.bits]) + 8, 8)
            found |= {self.gemm.variant(Product(tokens, height, depth, encoding)) for tokens in counts}
        return found

    def takes_norms_early(self, tokens: int) -> bool:
        """Whether a product of so many tokens would use what `note_normed` offers."""
        return tokens <= self._limits[16]

    def note_normed(self, x: Array, norm: Norm | None, split: SplitNorm | None = None) -> None:
        """For the next product, `normed` holds norm(x), or the first half of it if `split`."""
        self._ready = (x.data.ptr, len(x), norm, split) if norm else None

    def __call__(
        self,
        mode: Mode,
        x: Array,
        linear: Linear,
        out: Array,
        *,
        norm: Norm | None = None,
        next_norm: Norm | None = None,
        next_linear: Linear | None = None,
    ) -> None:
        """`next_norm` and `next_linear` are the promises of `ModelOps`, about the product after this one."""
        self._check(x, linear, out)
        if self._takes_fp8_cores(len(x), linear):
            self._on_fp8_cores(mode, x, linear, out, norm, next_linear)
        elif len(x) > self._limits[Encoding.of(quantized.format_of(linear.weight)).bits]:
            self._on_plain_weights(mode, x, linear, out, norm)
        else:
            self._on_own_gemm(mode, x, linear, out, norm, next_norm)

    def _takes_fp8_cores(self, tokens: int, linear: Linear) -> bool:
        fp8 = self._fp8_cores and isinstance(quantized.format_of(linear.weight), Fp8)
        return fp8 and tokens > FP8_CORE_LIMIT and linear.weight.shape[1] % UNIT == 0

    def _on_own_gemm(
        self, mode: Mode, x: Array, linear: Linear, out: Array, norm: Norm | None, next_norm: Norm | None
    ) -> None:
        ready, self._ready = self._ready, None
        ends = begins = None
        if norm and ready and ready[:2] == (x.data.ptr, len(x)) and ready[2] is norm:
            x, ends = self.normed[: len(x)], ready[3]
        elif norm:
            x = self._normalize(x, norm)
        if next_norm:
            begins = SplitNorm(next_norm, self.normed[: len(x)], self._squares)
            self.note_normed(out, next_norm, begins)
        self.gemm(mode, self._arrange(x, linear), linear, out, ends=ends, begins=begins)

    def _check(self, x: Array, linear: Linear, out: Array) -> None:
        """Neither the copy engine nor cuBLASLt checks what it is given."""
        weight = linear.weight
        inputs = [x] if isinstance(weight, Quantized) else [x, weight]
        for array in inputs:
            if array.dtype != self._dtype:
                raise TypeError(f"a {self._dtype} model cannot multiply an array of {array.dtype}")
        if out.dtype not in (self._dtype, np.float32) or not all(array.flags.c_contiguous for array in (*inputs, out)):
            raise TypeError(f"the arrays of a product must be contiguous, and the result {self._dtype} or float32")
        if x.shape[1] != weight.shape[1] or len(x) != len(out) or out.shape[1] % 8:
            raise ValueError(f"cannot multiply {x.shape} by {weight.shape} transposed into {out.shape}")

    def _normalize(self, x: Array, norm: Norm, coded: Coded | None = None) -> Array:
        self.rowwise.normalize(x, norm, self.normed[: len(x)], coded)
        return self.normed[: len(x)]

    def _arrange(self, x: Array, linear: Linear) -> Array:
        order = quantized.order_of(linear.weight)
        if order is None:
            return x
        self.rowwise.arrange(x, order, arranged := _shaped(self._arranged, x.shape))
        return arranged

    def _on_fp8_cores(
        self, mode: Mode, x: Array, linear: Linear, out: Array, norm: Norm | None, next_linear: Linear | None
    ) -> None:
        """cuBLASLt takes FP8 tokens four at a time. The few left over stay in 16 bits."""
        count = len(x) // 4 * 4
        coded, coded_for = self._codes(count, x.shape[1]), self._coded_for
        if norm:
            x = self._normalize(x, norm, coded)
        elif coded_for is not linear:
            self.rowwise.arrange(x, None, x[:count], coded)
        self._coded_for = next_linear if next_linear and self._takes_fp8_cores(len(x), next_linear) else None
        next_coded = self._codes(count, out.shape[1]) if self._coded_for else None
        self._through_cublas(mode, coded, linear, out[:count], next_coded)
        if count < len(x):
            self.gemm(mode, x[count:], linear, out[count:])

    def _codes(self, rows: int, width: int) -> Coded:
        return Coded(_shaped(self._coded.codes, (rows, width)), _shaped(self._coded.scales, (width // UNIT, rows)))

    def _on_plain_weights(self, mode: Mode, x: Array, linear: Linear, out: Array, norm: Norm | None) -> None:
        weight = linear.weight
        x = self._arrange(self._normalize(x, norm) if norm else x, linear)
        if isinstance(weight, Quantized):
            linear = Linear(_shaped(self._expanded, weight.shape), linear.bias)
            quantized.expand(self._launcher, weight, linear.weight)
        self._through_cublas(mode, x, linear, out)

    def _through_cublas(
        self, mode: Mode, x: Array | Coded, linear: Linear, out: Array, coded: Coded | None = None
    ) -> None:
        """A gate's result goes to `coded` instead of `out`, if that is given."""
        self._ready = None
        if mode is not Mode.GATE:
            self._cublas(x, linear, out, add=mode is Mode.ADD)
            return
        gate_up = _shaped(self._gate_up, (len(out), linear.weight.shape[0]))
        self._cublas(x, linear, gate_up)
        self.rowwise.gate(gate_up, out, coded)


def _shaped(scratch: Array, shape: tuple[int, int]) -> Array:
    return scratch[: shape[0] * shape[1]].reshape(shape)
