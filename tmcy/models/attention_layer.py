"""The attention half of a layer."""

from __future__ import annotations

import numpy as np

from tmcy.backend.attention import AttentionOps, Rope
from tmcy.backend.interface import Arena, ModelOps, ModelShape
from tmcy.backend.layouts import Array, StepPlan
from tmcy.checkpoint.weights import LayerWeights
from tmcy.models.parallel import Whole


class UnifiedAttentionLayer:
    """x += output(attend(qkv(norm(x)))), for prefilling and decoding sequences at once. All layers share it."""

    def __init__(
        self,
        ops: ModelOps,
        attention_ops: AttentionOps,
        part: Whole,
        shape: ModelShape,
        rope: Rope,
        arena: Arena,
        *,
        dtype: np.dtype,
        max_tokens: int,
    ) -> None:
        self._ops, self._attention_ops, self._part, self._rope = ops, attention_ops, part, rope
        self._buffers = (
            arena.empty((max_tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim), dtype),
            arena.empty((max_tokens, shape.heads * shape.head_dim), dtype),
            arena.empty((max_tokens, shape.head_dim // 2, 2), np.float32),
        )

    def prepare(self, plan: StepPlan) -> None:
        self._qkv, self._context, self._rotary = (buffer[: len(plan.tokens)] for buffer in self._buffers)
        self._attention_ops.rotary(plan, self._rope, out=self._rotary)

    def forward(self, x: Array, weights: LayerWeights, cache: Array, plan: StepPlan) -> None:
        self._ops.project(x, weights.qkv, norm=weights.attention_norm, out=self._qkv)
        self._attention_ops.attend(self._qkv, weights.attention, self._rotary, cache, plan, out=self._context)
        self._part.add_projection(self._context, weights.output, into=x, next_norm=weights.ffn_norm)
