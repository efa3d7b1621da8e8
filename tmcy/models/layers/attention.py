"""Grouped-query attention over a paged cache."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, ProjectionNorms, QkvLayout
from tmcy.backend.model_ops import Linear, Operand, Store
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.mixer import MixerBlock
from tmcy.models.rope import RopeConfig
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.sharding import share_heads


@dataclass(frozen=True)
class QkNorm:
    """RMS norms of the queries and keys, before RoPE, in the modules q_norm and k_norm.

    Attributes:
        weighted: False if the norms have no weights, and so no modules.
        all_heads: one norm spans all of a token's queries and one all its keys. Otherwise each head has its own.
        centred: the heads' norms multiply by 1 + weight.
        values: each value head is normed too, without a weight.
    """

    eps: float
    weighted: bool = True
    all_heads: bool = False
    centred: bool = False
    values: bool = False


@dataclass(frozen=True)
class Attention:
    """Each rank holds some KV heads and their queries. Module names are within `module`.

    Attributes:
        rope: None for a layer without positions.
        window: a token sees this many positions, its own included; 0 for all of them.
        bidirectional: the tokens of a decoding sequence see the later ones too.
        scale: multiplies q·k. By default 1 / √head_dim.
        query_growth: (β, n), to multiply a query by 1 + β ln(1 + ⌊position / n⌋).
        sinks: each head's softmax has one more logit, from the tensor `sinks`.
        cache_of: the earlier layer whose keys and values this one reads. It then projects only queries.
        qkv: the three modules; or two, if the keys before their norm and RoPE are the values; or one that holds
            all queries, then all keys, then all values.
        interleaved: the one module holds, for each KV head in turn, its queries, its key and its value.
        inputs: the width of its input, if that is not the residual stream's.
        gate: a module without a bias, whose sigmoid multiplies the heads' outputs.
        gated_queries: the queries' module has such a gate after each query.
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig | None
    window: int = 0
    scale: float | None = None
    query_growth: tuple[float, int] = (0.0, 1)
    qk_norm: QkNorm | None = None
    sinks: bool = False
    cache_of: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    module: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    interleaved: bool = False
    gate: str | None = None
    gated_queries: bool = False
    output: str = "o_proj"
    inputs: int | None = None
    bidirectional: bool = False

    def build(self, weights: WeightBuilder, layer: str) -> AttentionBlock:
        parent, hidden, size = f"{layer}.{self.module}", weights.hidden, self.head_dim
        queries, keys = share_heads(self.heads, self.kv_heads, weights.rank, weights.ranks)
        rotary_dim = 2 * len(self.rope.frequencies) if self.rope else 0
        sizes = queries.size, keys.size, size, rotary_dim, weights.kv_bits
        shape = AttentionShape(weights.dtype, *sizes, self._layout, *self.query_growth, self.bidirectional)

        inputs = Share.whole(self.inputs or hidden.size)
        parts = [
            Part(f"{parent}.{name}", (total * size, inputs.size), own.times(size), inputs, biased=name != self.gate)
            for name, total, own in self._projections(queries, keys)
        ]
        qkv = weights.linear(parts, bias=self.qkv_bias)
        head_norms, projection_norms = self._head_norms(weights, parent), self._projection_norms(weights, parent)
        output = Part(f"{parent}.{self.output}", (hidden.size, self.heads * size), hidden, queries.times(size))
        if keys.size == 1:
            _check_padding(weights, output)
        sinks = weights.vector(f"{parent}.sinks", self.heads, queries) if self.sinks else None
        scale = size**-0.5 if self.scale is None else self.scale
        return AttentionBlock(
            qkv=qkv,
            projection_norms=projection_norms,
            params=AttentionParams(scale, self.window, head_norms, sinks),
            output=weights.linear([output], bias=self.output_bias, summed=True),
            ops=weights.attention_ops(shape),
            rope=weights.rope(self.rope, shape) if self.rope else None,
            cache=weights.cache(layer, shape, self.window)
            if self.cache_of is None
            else weights.cache_of(self.cache_of),
            projected=weights.scratch("qkv", shape.qkv_width),
            squares=weights.scratch("qk_squares", 2 if projection_norms else 0, float32=True),
            context=weights.scratch("context", queries.size * size),
        )

    @property
    def _layout(self) -> QkvLayout:
        if self.cache_of is not None:
            return QkvLayout.Q
        if len(self.qkv) == 2:
            return QkvLayout.QK
        if self.gated_queries:
            return QkvLayout.GATED_QKV
        return QkvLayout.INTERLEAVED if self.interleaved else QkvLayout.QKV_GATES if self.gate else QkvLayout.QKV

    def _projections(self, queries: Share, keys: Share) -> list[tuple[str, int, Share]]:
        """The rows of the fused matrix, in heads: a module, how many it has, and this rank's share of them."""
        heads, kv_heads = self.heads, self.kv_heads
        if self.gated_queries:
            heads, queries = 2 * heads, queries.times(2)
        if self.cache_of is not None:
            runs = [(self.qkv[0], heads, queries)]
        elif self.interleaved:
            runs = [(self.qkv[0], heads + 2 * kv_heads, own) for own in _interleaved(queries, keys, heads // kv_heads)]
        elif len(self.qkv) == 1:
            shares = queries, keys.shifted(heads), keys.shifted(heads + kv_heads)
            runs = [(self.qkv[0], heads + 2 * kv_heads, own) for own in shares]
        else:
            runs = list(zip(self.qkv, (heads, kv_heads, kv_heads), (queries, keys, keys), strict=False))
        return [*runs, (self.gate, heads, queries)] if self.gate else runs

    def _head_norms(self, weights: WeightBuilder, parent: str) -> HeadNorms | None:
        norm = self.qk_norm
        if norm is None or norm.all_heads:
            return None
        if not norm.weighted:
            return HeadNorms(norm.eps)
        mean, names = 0.0 if norm.centred else 1.0, "qk" if self.cache_of is None else "q"
        gammas = {name: weights.vector(f"{parent}.{name}_norm.weight", self.head_dim, mean=mean) for name in names}
        return HeadNorms(norm.eps, gammas["q"], gammas.get("k"), norm.centred, norm.values)

    def _projection_norms(self, weights: WeightBuilder, parent: str) -> ProjectionNorms | None:
        """A KV head that several ranks hold is in the sum of squares once for each. All are held equally often."""
        if self.qk_norm is None or not self.qk_norm.all_heads:
            return None
        size = self.head_dim
        shares = [share_heads(self.heads, self.kv_heads, rank, weights.ranks) for rank in range(weights.ranks)]
        q, k = (
            weights.vector(f"{parent}.{name}_norm.weight", total * size, own.times(size), mean=1.0)
            for name, total, own in zip("qk", (self.heads, self.kv_heads), shares[weights.rank], strict=True)
        )
        held = sum(keys.stop - keys.start for _, keys in shares)
        return ProjectionNorms(self.qk_norm.eps, q, k, self.heads * size, held * size)


@dataclass(frozen=True)
class AttentionBlock(MixerBlock):
    """`ops`, `rope` and `cache` are indices into a `Step`."""

    qkv: Linear
    projection_norms: ProjectionNorms | None
    params: AttentionParams
    output: Linear
    ops: int
    rope: int | None
    cache: int
    projected: Scratch
    squares: Scratch
    context: Scratch

    def mix(self, x: Operand, step: Step) -> None:
        attention, cache, context = step.attention_ops[self.ops], step.caches[self.cache], step.buffers[self.context]
        qkv = step.ops.project(x, self.qkv, Store(step.buffers[self.projected]))
        if self.projection_norms:
            attention.sum_squares(qkv, out=(squares := step.buffers[self.squares]))
            if step.collectives:
                step.collectives.all_reduce(squares)
            attention.normalize_projections(qkv, squares, self.projection_norms)
        rotary = None if self.rope is None else step.rotary[self.rope]
        attention.attend(qkv, self.params, rotary, cache.blocks, step.plans[cache.group], out=context)


def _interleaved(queries: Share, keys: Share, group: int) -> list[Share]:
    """A rank's heads in a matrix that has each KV head's queries, key and value side by side."""
    if queries.size == keys.size * group:
        return [keys.times(group + 2)]
    skipped = 2 * keys.start  # the keys and values of earlier groups
    return [queries.shifted(skipped), Share(keys.stop * group + skipped, keys.stop * (group + 2), 2)]


def _check_padding(weights: WeightBuilder, output: Part) -> None:
    """A padding query of a real KV head has an output, which must meet weights of zero.

    Where padding columns share a group with real ones, their code of 0 does not stand for zero.
    """
    (start, stop, size), encoding = output.columns, weights.encoding(output.module)
    if (
        isinstance(encoding, Grouped)
        and stop - start not in (0, size)
        and (not encoding.group or stop % encoding.group)
    ):
        raise CheckpointError(
            f"{output.module} has a group_size that its heads cannot be padded under; use a tp that divides them"
        )
