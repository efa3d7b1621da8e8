"""Launches cuda/pooling.cu."""

from __future__ import annotations

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear


class CudaPoolingOps:
    def __init__(self, launcher: Launcher, dtype: np.dtype) -> None:
        self._pool, self._score = (launcher.kernel(variants.pooling(dtype), name) for name in ("pool", "score"))

    def pool(self, states: Array, scale: float, *, add: bool, normalize: bool, out: Array) -> None:
        count, stride = states.shape
        self._pool(
            (1,),
            1024,
            states=states,
            out=out,
            count=count,
            stride=stride,
            width=len(out),
            add=add,
            normalize=normalize,
            scale=scale,
        )

    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        self._score((len(out),), 256, x=x, weight=linear.weight, bias=linear.bias, out=out, depth=len(x), relu=relu)
