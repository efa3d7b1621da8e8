"""`ModelOps` on the GPU: chooses between our GEMM and cuBLASLt, and fuses what that choice allows."""

from __future__ import annotations

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.attention import MAX_GROUP, PagedAttention
from tmcy.backend.gpu.cublaslt import CublasLt
from tmcy.backend.gpu.gemm import Gemm, Mode, SplitNorm
from tmcy.backend.gpu.launcher import Kernel, Launcher
from tmcy.backend.gpu.variants import HEAD_DIMS, SLAB_WIDTH
from tmcy.backend.interface import Arena, Attention, Linear, ModelShape, Norm, Rope
from tmcy.backend.layouts import Array, SplitPolicy, StepPlan


def check_shape(shape: ModelShape) -> None:
    if shape.head_dim not in HEAD_DIMS:
        raise ValueError(f"head_dim is {shape.head_dim}; the GPU backend has kernels for 64 and 128")
    for name, size in (("hidden_size", shape.hidden), ("intermediate_size", shape.intermediate)):
        if size % SLAB_WIDTH:
            raise ValueError(f"{name} is {size}; the GPU backend needs a multiple of {SLAB_WIDTH}")
    if shape.heads > MAX_GROUP * shape.kv_heads:
        raise ValueError(
            f"num_attention_heads is {shape.heads} for {shape.kv_heads} KV heads; "
            f"the GPU backend takes at most {MAX_GROUP} to each"
        )


class CudaModelOps:
    def __init__(self, launcher: Launcher, shape: ModelShape, arena: Arena, max_tokens: int, max_rows: int) -> None:
        check_shape(shape)
        self._launcher, self._dtype = launcher, shape.dtype
        self._rowwise = variants.rowwise(shape.dtype)
        self._gemm = Gemm(launcher, shape.dtype)
        self._attention = PagedAttention(launcher, shape, arena, max_rows)
        self._normed = arena.empty((max_tokens, shape.hidden), shape.dtype)
        self._squares = arena.empty((self._gemm.max_tokens, -(-shape.hidden // 128) * 4), np.float32)
        self._begun: tuple[int, SplitNorm] | None = None  # the address of the last residual, and its next norm
        if max_tokens > self._gemm.max_tokens:
            self._cublas = CublasLt(launcher, arena)
            self._gate_up = arena.empty((max_tokens, 2 * shape.intermediate), shape.dtype)

        matrices = [
            ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.hidden),
            (shape.hidden, shape.heads * shape.head_dim),
            (2 * shape.intermediate, shape.hidden),
            (shape.hidden, shape.intermediate),
            (shape.vocab, shape.hidden),
        ]
        launcher.load({self._rowwise} | self._attention.variants | self._gemm.variants(matrices, max_tokens))

    @property
    def split_policy(self) -> SplitPolicy:
        return self._attention.split_policy

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array) -> None:
        self._kernel("embed")(
            (len(out),),
            _threads_for(out),
            overlap=False,
            tokens=plan.tokens,
            history=history,
            table=table,
            out=out,
            history_stride=history.shape[1],
            width=out.shape[1],
        )

    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        self._kernel("rotary")(
            (len(out),),
            len(rope.frequencies),
            tokens=plan.tokens,
            frequencies=rope.frequencies,
            out=out,
            amplitude=rope.amplitude,
            dynamic_factor=rope.dynamic_factor,
            dynamic_length=rope.dynamic_length,
        )

    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        self._kernel("normalize")(
            (len(out),),
            _threads_for(out),
            x=x,
            gamma=norm.weight,
            samples=samples,
            out=out,
            width=x.shape[1],
            eps=norm.eps,
        )

    def project(self, x: Array, linear: Linear, *, out: Array, norm: Norm | None = None) -> None:
        x, ends = self._apply(norm, x)
        if self._fused(x, linear, out):
            self._gemm(Mode.STORE if out.dtype == self._dtype else Mode.STORE_FLOAT, x, linear, out, ends=ends)
        else:
            self._cublas(x, linear, out)

    def gated_project(self, x: Array, gate_up: Linear, *, norm: Norm, out: Array) -> None:
        x, ends = self._apply(norm, x)
        if self._fused(x, gate_up, out):
            self._gemm(Mode.GATE, x, gate_up, out, ends=ends)
            return
        tokens, width = out.shape
        self._cublas(x, gate_up, self._gate_up[:tokens])
        self._kernel("gate")((tokens, -(-width // 1024)), 128, gate_up=self._gate_up, out=out, width=width)

    def add_projection(self, x: Array, linear: Linear, *, into: Array, next_norm: Norm | None = None) -> None:
        self._begun = None
        if not self._fused(x, linear, into):
            self._cublas(x, linear, into, add=True)
            return
        # In float16, γ ⊙ x can overflow before it is divided by rms(x). There the norm stays whole.
        begins = None
        if next_norm and self._dtype != np.float16:
            begins = SplitNorm(next_norm, self._normed[: len(x)], self._squares)
            self._begun = (into.data.ptr, begins)
        self._gemm(Mode.ADD, x, linear, into, begins=begins)

    def attend(
        self, qkv: Array, attention: Attention, rotary: Array, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        self._attention(qkv, attention, rotary, cache, plan, out)

    def _kernel(self, name: str) -> Kernel:
        return self._launcher.kernel(self._rowwise, name)

    def _fused(self, x: Array, linear: Linear, out: Array) -> bool:
        """Whether this product is for our own GEMM. Neither that nor cuBLASLt checks what it is given."""
        if not (x.dtype == linear.weight.dtype == self._dtype and out.dtype in (self._dtype, np.float32)):
            raise TypeError(
                f"cannot multiply {x.dtype} by {linear.weight.dtype} into {out.dtype} in a {self._dtype} model"
            )
        if x.shape[1] != linear.weight.shape[1] or len(x) != len(out) or out.shape[1] % 8:
            raise ValueError(f"cannot multiply {x.shape} by {linear.weight.shape} transposed into {out.shape}")
        if not (x.flags.c_contiguous and linear.weight.flags.c_contiguous and out.flags.c_contiguous):
            raise TypeError("the arrays of a product must be contiguous")
        return len(x) <= self._gemm.max_tokens

    def _apply(self, norm: Norm | None, x: Array) -> tuple[Array, SplitNorm | None]:
        """The input of a product under `norm`, and the part of the norm left to that product."""
        begun, self._begun = self._begun, None
        if norm is None:
            return x, None
        if begun and begun[0] == x.data.ptr and begun[1].norm is norm and len(begun[1].scaled) == len(x):
            return begun[1].scaled, begun[1]
        normed = self._normed[: len(x)]
        self.normalize(x, norm, out=normed)
        return normed, None


def _threads_for(rows: Array) -> int:
    """Threads to a row: one access each when rows are few and latency counts, else up to four."""
    chunks = rows.shape[1] // 8 if len(rows) <= 256 else rows.shape[1] // 32
    return min(1024, max(32, -(-chunks // 32) * 32))
