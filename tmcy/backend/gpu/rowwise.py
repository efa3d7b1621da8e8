"""Launches cuda/rowwise.cu."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Norm
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.rounding import round_up


class Coded(NamedTuple):
    """Activations in FP8: uint8 [rows, width], and float32 scales [width / 128, rows]."""

    codes: Array
    scales: Array


def threads_for(rows: Array) -> int:
    """Threads to a row: one access each when rows are few and latency counts, else about four."""
    chunks = rows.shape[1] // 8 if len(rows) <= 256 else rows.shape[1] // 32
    return min(1024, max(32, round_up(chunks, 32)))


class Rowwise:
    """Where a method takes `coded`, the first rows go there instead of to `out`."""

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

    def normalize(self, x: Array, norm: Norm, out: Array, coded: Coded | None = None, samples: Array = None) -> None:
        self._launch("normalize", out, coded, x=x, gamma=norm.weight, samples=samples, eps=norm.eps)

    def gate(self, gate_up: Array, out: Array, coded: Coded | None = None) -> None:
        self._launch("gate", out, coded, gate_up=gate_up)

    def arrange(self, x: Array, order: Array | None, out: Array, coded: Coded | None = None) -> None:
        self._launch("arrange", out, coded, x=x, order=order)

    def _launch(self, name: str, out: Array, coded: Coded | None, **fields: Any) -> None:
        self._launcher.kernel(self.variant, name)(
            (len(out),),
            threads_for(out),
            out=out,
            codes=coded and coded.codes,
            code_scales=coded and coded.scales,
            coded_rows=len(coded.codes) if coded else 0,
            width=out.shape[1],
            **fields,
        )
