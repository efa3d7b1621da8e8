"""The ops that turn one sequence's last hidden states into an embedding or scores."""

from __future__ import annotations

from typing import Protocol

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear


class PoolingOps(Protocol):
    """Vectors are contiguous float32."""

    def pool(self, states: Array, scale: float, *, add: bool, normalize: bool, out: Array) -> None:
        """out = scale × the sum of the rows of `states`, cut to out's length, plus out itself if `add`.

        With `normalize`, out is then divided by its length, or by 1e-12 if that is more.
        """

    def score(self, x: Array, linear: Linear, *, relu: bool, out: Array) -> None:
        """out = linear(x), or max(0, linear(x)). The weights are not quantised."""
