"""`PoolingOps` in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm
from tmcy.backend.pooling import PoolRun
from tmcy.backend.reference.model import rms_norm
from tmcy.backend.reference.streams import Queueing, queued


class ReferencePoolingOps(Queueing):
    @queued
    def pool(self, stream: Array, norm: Norm, runs: Sequence[PoolRun], *, overflowed: Array) -> None:
        for slot, first, tokens, before, total, normalize, out in runs:
            if not before:
                out[...] = 0
            for row in rms_norm(stream[first : first + tokens], norm):
                out += row[: len(out)]
            if before + tokens == total:
                out /= total
                if not np.isfinite(out).all():
                    overflowed[slot] = 1
                if normalize:
                    out /= np.maximum(np.linalg.norm(out), np.float32(1e-12))

    @queued
    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        y = linear.weight @ x + (0 if linear.bias is None else linear.bias)
        out[...] = np.maximum(y, 0) if relu else y
