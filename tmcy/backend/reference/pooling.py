"""`PoolingOps` in NumPy."""

from __future__ import annotations

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear
from tmcy.backend.reference.streams import Queueing, queued


class ReferencePoolingOps(Queueing):
    @queued
    def pool(self, states: Array, scale: float, *, add: bool, normalize: bool, out: Array) -> None:
        out[...] = np.float32(scale) * states[:, : len(out)].sum(axis=0) + (out if add else 0)
        if normalize:
            out /= np.maximum(np.linalg.norm(out), np.float32(1e-12))

    @queued
    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        y = linear.weight @ x + (0 if linear.bias is None else linear.bias)
        out[...] = np.maximum(y, 0) if relu else y
