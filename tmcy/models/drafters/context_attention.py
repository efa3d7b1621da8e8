"""Attention that can fill its cache without attending. That is all a drafter needs of the target's positions."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.model_ops import Linear, Operand, Store
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.attention import Attention, AttentionBlock
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.sharding import share_heads


@dataclass(frozen=True)
class ContextAttention(Attention):
    """It keeps a second matrix, without the queries."""

    def build(self, weights: WeightBuilder, layer: str) -> ContextAttentionBlock:
        keys = share_heads(self.heads, self.kv_heads, weights.rank, weights.ranks)[1].times(self.head_dim)
        inputs = Share.whole(self.inputs or weights.hidden.size)
        matrix = self.kv_heads * self.head_dim, inputs.size
        parts = [Part(f"{layer}.{self.module}.{name}", matrix, keys, inputs) for name in self.qkv[1:]]
        return ContextAttentionBlock(
            **vars(super().build(weights, layer)),
            kv=weights.linear(parts, bias=self.qkv_bias),
            projected_kv=weights.scratch("qkv", 2 * keys.size),
        )


@dataclass(frozen=True)
class ContextAttentionBlock(AttentionBlock):
    kv: Linear
    projected_kv: Scratch

    def write_context(self, context: Operand, step: Step) -> None:
        assert self.rope is not None
        cache, kv = step.caches[self.cache], step.ops.project(context, self.kv, Store(step.buffers[self.projected_kv]))
        step.attention_ops[self.ops].write_cache(
            kv, self.params, step.rotary[self.rope], cache.blocks, step.plans[cache.group]
        )
