"""RMS norms."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.model_ops import Norm
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class RMSNorm:
    """A norm of the residual stream's width. If `centred`, it multiplies by 1 + weight."""

    module: str
    eps: float
    centred: bool = False
    tensor: str = "weight"

    def build(self, weights: WeightBuilder, parent: str) -> Norm:
        name, mean = f"{parent}.{self.module}.{self.tensor}", 0.0 if self.centred else 1.0
        return Norm(weights.vector(name, weights.hidden.size, mean=mean), self.eps, self.centred)
