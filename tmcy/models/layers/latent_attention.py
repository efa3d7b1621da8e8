"""Latent attention (MLA): a token caches one latent and one rotated key, which all heads share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from tmcy.backend.latent_attention import LatentOps, LatentParams, LatentShape
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm, Normed, Operand, Store
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.mixer import MixerBlock
from tmcy.models.lora.adapted_ops import addend_of
from tmcy.models.rope import RopeConfig
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.sharding import share


@dataclass(frozen=True)
class LatentAttention:
    """Each rank holds some heads, and the whole cache. `LatentShape` explains the sizes.

    Attributes:
        query_rank: queries come through a normed latent of this width, or with None, from one projection.
        scale: multiplies q·k.
        eps: of the latents' norms.
        bias: on the projections to the latents, and on the output.
    """

    heads: int
    latent_dim: int
    key_dim: int
    value_dim: int
    query_rank: int | None
    rope: RopeConfig
    adjacent_pairs: bool
    scale: float
    eps: float
    bias: bool = False
    module: str = "self_attn"
    kv_heads = 1

    @property
    def head_dim(self) -> int:
        """Of a query and a key."""
        return self.key_dim + 2 * len(self.rope.frequencies)

    def build(self, weights: WeightBuilder, layer: str) -> LatentAttentionBlock:
        parent, hidden = f"{layer}.{self.module}", weights.hidden.size
        if weights.kv_bits != 16:
            raise CheckpointError(f"quant_policy={weights.kv_bits} is not supported with latent attention")
        if isinstance(encoding := weights.encoding(f"{parent}.kv_b_proj"), Grouped) and encoding.reordered:
            raise CheckpointError("desc_act, or actorder by group, is not supported with latent attention")
        own, rotary_dim = share(self.heads, weights.rank, weights.ranks), self.head_dim - self.key_dim
        shape = LatentShape(
            weights.dtype, own.size, self.latent_dim, rotary_dim, self.key_dim, self.value_dim, self.adjacent_pairs
        )

        def whole(name: str, outputs: int) -> Linear:
            part = Part(f"{parent}.{name}", (outputs, hidden), Share.whole(outputs), weights.hidden)
            return weights.linear([part], bias=self.bias)

        def by_head(name: str, size: int, inputs: int) -> Linear:
            part = Part(f"{parent}.{name}", (self.heads * size, inputs), own.times(size), Share.whole(inputs))
            return weights.linear([part])

        def norm_weight(name: str, size: int) -> Array:
            return weights.vector(f"{parent}.{name}.weight", size, mean=1.0)

        rank, values = self.query_rank, own.times(self.value_dim)
        up = by_head("kv_b_proj", self.key_dim + self.value_dim, self.latent_dim)
        output = Part(f"{parent}.o_proj", (hidden, self.heads * self.value_dim), weights.hidden, values)
        return LatentAttentionBlock(
            query_latent=(whole("q_a_proj", rank), Norm(norm_weight("q_a_layernorm", rank), self.eps))
            if rank
            else None,
            query=by_head("q_b_proj" if rank else "q_proj", self.head_dim, rank or hidden),
            latent=whole("kv_a_proj_with_mqa", shape.cell_dim),
            params=LatentParams(self.scale, norm_weight("kv_a_layernorm", self.latent_dim), self.eps, up.weight),
            up=up,
            output=weights.linear([output], bias=self.bias, summed=True),
            ops=weights.attention_ops(shape),
            rope=weights.rope(self.rope, shape),
            cache=weights.cache(layer, shape, 0),
            query_latents=weights.scratch("query_latents", rank or 0),
            queries=weights.scratch("qkv", own.size * self.head_dim),
            latents=weights.scratch("latents", shape.cell_dim),
            absorbed=weights.scratch("absorbed", own.size * shape.cell_dim),
            context=weights.scratch("context", values.size),
        )


@dataclass(frozen=True)
class LatentAttentionBlock(MixerBlock):
    """`ops`, `rope` and `cache` are indices into a `Step`."""

    query_latent: tuple[Linear, Norm] | None
    query: Linear
    latent: Linear
    params: LatentParams
    up: Linear
    output: Linear
    ops: int
    rope: int
    cache: int
    query_latents: Scratch
    queries: Scratch
    latents: Scratch
    absorbed: Scratch
    context: Scratch

    def mix(self, x: Operand, step: Step) -> None:
        attention, project = cast(LatentOps, step.attention_ops[self.ops]), step.ops.project
        cache, context = step.caches[self.cache], step.buffers[self.context]
        latents = project(x, self.latent, Store(step.buffers[self.latents]))
        if self.query_latent:
            linear, norm = self.query_latent
            x = Normed(project(x, linear, Store(step.buffers[self.query_latents])), norm)
        queries = project(x, self.query, Store(step.buffers[self.queries]))
        rotary, plan = step.rotary[self.rope], step.plans[cache.group]
        scratch, addend = step.buffers[self.absorbed], addend_of(self.up, step.ops)
        attention.attend(
            queries, latents, self.params, rotary, cache.blocks, plan, scratch=scratch, out=context, addend=addend
        )
