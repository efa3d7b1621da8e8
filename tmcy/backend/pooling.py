"""The ops that turn sequences' residual streams into embeddings or scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm


class PoolRun(NamedTuple):
    """`tokens` adjacent tokens of a step, from `first`. They follow `before` of the `total` that a sequence pools.

    Attributes:
        out: the mean of all their normed rows, cut to its length. Until the last run it holds a sum.
        normalize: the mean is divided by its length, or by 1e-12 if that is more.
    """

    slot: int
    first: int
    tokens: int
    before: int
    total: int
    normalize: bool
    out: Array


class PoolingOps(Protocol):
    """Vectors are contiguous float32."""

    def pool(self, stream: Array, norm: Norm, runs: Sequence[PoolRun], *, overflowed: Array) -> None:
        """Add each run to its `out`. If that completes a mean that is not finite, `overflowed[slot]` becomes 1.

        The result's bits do not depend on how a sequence is cut into runs.
        """

    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        """out = linear(x), or max(0, linear(x)). The weights are not quantised."""
