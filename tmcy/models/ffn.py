"""The feed-forward half of a layer."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, ModelOps, ModelShape, Norm
from tmcy.backend.layouts import Array, StepPlan
from tmcy.checkpoint.weights import LayerWeights
from tmcy.models.parallel import Whole


class FFN:
    """x += down(silu(gate(norm(x))) ⊙ up(norm(x))). Or a mixture of such experts. All layers share it."""

    def __init__(
        self, ops: ModelOps, part: Whole, shape: ModelShape, arena: Arena, *, dtype: np.dtype, max_tokens: int
    ) -> None:
        self._ops, self._part = ops, part
        self._gated = arena.empty((max_tokens * shape.intermediate,), dtype)

    def forward(self, x: Array, weights: LayerWeights, plan: StepPlan, next_norm: Norm | None) -> None:
        if weights.experts:
            self._part.add_experts(x, weights.experts, plan, norm=weights.ffn_norm, next_norm=next_norm)
            return
        gated = self._gated[: len(x) * weights.down.weight.shape[1]].reshape(len(x), -1)
        self._ops.gated_project(x, weights.gate_up, norm=weights.ffn_norm, out=gated, down=weights.down)
        self._part.add_projection(gated, weights.down, into=x, next_norm=next_norm)
