"""Launches cuda/rowwise.cu."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import AddResidual, Gated, Linear, Norm, Normed, NormedSum
from tmcy.backend.rounding import ceil_div, round_up

NARROW_OUTPUTS = 4  # to a thread block


class Fp8Rows(NamedTuple):
    """Activations in FP8: uint8 [rows, width], and float32 scales [width / 128, rows]."""

    codes: Array
    scales: Array


def norm_threads(rows: Array) -> int:
    """Threads to a row that is held in registers. They decide the order of a norm's sum, so only the width counts."""
    return min(1024, round_up(rows.shape[1] // 8, 32))


def threads_for(rows: Array) -> int:
    """Threads to a row that is read once: one access each when rows are few and latency counts, else about four."""
    return norm_threads(rows) if len(rows) <= 256 else min(1024, round_up(ceil_div(rows.shape[1], 32), 32))


def norm_fields(norm: Norm | None, prefix: str = "") -> dict[str, Any]:
    """A norm as a kernel's arguments. They are blank for None."""
    weight, offset, eps = (norm.weight, norm.offset, norm.eps) if norm else (None, 0.0, 0.0)
    return {f"{prefix}gamma": weight, f"{prefix}offset": offset, f"{prefix}eps": eps}


class Rowwise:
    """Where a method takes `fp8`, the first rows go there instead of to `out`."""

    def __init__(self, launcher: Launcher, dtype: np.dtype) -> None:
        self._launcher = launcher
        self.variant = variants.rowwise(dtype)

    def embed(self, plan: StepPlan, history: Array, table: Array, out: Array, first_id: int) -> None:
        self._launcher.kernel(self.variant, "embed")(
            (len(out),),
            threads_for(out),
            overlap=False,
            tokens=plan.tokens,
            history=history,
            table=table,
            out=out,
            history_stride=history.shape[1],
            first_id=first_id,
            table_rows=len(table),
            width=out.shape[1],
        )

    def normalize(self, x: Array, norm: Norm, out: Array, fp8: Fp8Rows | None = None, samples: Array = None) -> None:
        self._launch("normalize", norm_threads(out), out, fp8, x=x, samples=samples, **norm_fields(norm))

    def gather(self, x: Array, samples: Array, out: Array) -> None:
        kernel = self._launcher.kernel(self.variant, "gather")
        kernel((len(out),), threads_for(out), x=x, samples=samples, out=out, width=out.shape[1])

    def gate(self, x: Gated, out: Array, fp8: Fp8Rows | None = None) -> None:
        ups, first_up = (x.array, out.shape[1]) if x.ups is None else (x.ups, x.first_up)
        strides = {"gate_stride": x.array.shape[1], "up_stride": ups.shape[1]}
        operands = {"gates": x.array, "ups": ups, "first_up": first_up, "activation": x.activation}
        self._launch("gate", threads_for(out), out, fp8, **operands, **strides)

    def narrow_product(self, x: Normed, linear: Linear, out: Array) -> None:
        """The weights have 16 bits, and `out` is float32."""
        outputs, width = linear.weight.shape
        self._launcher.kernel(self.variant, "narrow_product")(
            (len(out), ceil_div(outputs, NARROW_OUTPUTS)),
            norm_threads(x.array),
            x=x.array,
            weights=linear.weight,
            bias=linear.bias,
            out=out,
            width=width,
            outputs=outputs,
            out_stride=out.shape[1],
            **norm_fields(x.norm),
        )

    def add_residual(self, y: Array | NormedSum, epilogue: AddResidual, normed: Array | None) -> None:
        """`normed` receives the epilogue's norm of the stream. It may be y."""
        post_norm, norm = epilogue.post_norm, epilogue.norm
        first, second = y if isinstance(y, NormedSum) else (None, None)
        rows: Array = first.array if first else y
        self._launcher.kernel(self.variant, "add_residual")(
            (len(rows),),
            norm_threads(rows),
            branch=rows,
            addend=second and second.array,
            stream=epilogue.stream,
            normed=normed,
            has_post_norm=post_norm is not None,
            scale=epilogue.scale,
            stream_scale=epilogue.stream_scale,
            width=rows.shape[1],
            **norm_fields(first and first.norm, "branch_"),
            **norm_fields(second and second.norm, "addend_"),
            **norm_fields(post_norm, "post_"),
            **norm_fields(norm, "next_"),
        )

    def scale(self, x: Array, factor: float, cap: float) -> None:
        is_float = x.dtype == np.float32
        self._launcher.kernel(self.variant, "scale")(
            (ceil_div(x.size, 8 * 256),),
            256,
            halves=None if is_float else x,
            floats=x if is_float else None,
            count=x.size,
            factor=factor,
            cap=cap,
        )

    def arrange(self, x: Array, order: Array | None, out: Array, fp8: Fp8Rows | None = None) -> None:
        self._launch("arrange", threads_for(out), out, fp8, x=x, order=order)

    def _launch(self, name: str, threads: int, out: Array, fp8: Fp8Rows | None, **fields: Any) -> None:
        self._launcher.kernel(self.variant, name)(
            (len(out),),
            threads,
            out=out,
            codes=fp8 and fp8.codes,
            code_scales=fp8 and fp8.scales,
            coded_rows=len(fp8.codes) if fp8 else 0,
            width=out.shape[1],
            **fields,
        )
