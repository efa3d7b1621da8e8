"""Launches cuda/pooling.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.rowwise import norm_fields
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm
from tmcy.backend.pooling import PoolRun

RUNS = 32  # to a launch
_COLUMNS = ("slots", "firsts", "counts", "befores", "totals", "normalizes", "outs", "widths")


class CudaPoolingOps:
    def __init__(self, launcher: Launcher, dtype: np.dtype) -> None:
        self._pool, self._score = (launcher.kernel(variants.pooling(dtype), name) for name in ("pool", "score"))

    def pool(self, stream: Array, norm: Norm, runs: Sequence[PoolRun], *, overflowed: Array) -> None:
        for start in range(0, len(runs), RUNS):
            some = runs[start : start + RUNS]
            entries = [(*run[:-1], run.out.data.ptr, len(run.out)) for run in some]
            columns = zip(*entries, *[(0,) * len(_COLUMNS)] * (RUNS - len(some)), strict=True)
            fields: dict[str, Any] = dict(zip(_COLUMNS, columns, strict=True)) | norm_fields(norm)
            self._pool((len(some),), 1024, stream=stream, overflowed=overflowed, hidden=stream.shape[1], **fields)

    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        self._score((len(out),), 256, x=x, weight=linear.weight, bias=linear.bias, out=out, depth=len(x), relu=relu)
