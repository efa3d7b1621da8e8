"""The model as the engine sees it."""

from __future__ import annotations

from collections.abc import Sequence

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.rounding import round_up
from tmcy.checkpoint import ModelWeights
from tmcy.comm.host_comm import HostComm
from tmcy.core.cache_spec import LayerCache, PagedCacheSpec
from tmcy.models.attention_layer import UnifiedAttentionLayer
from tmcy.models.ffn import FFN
from tmcy.models.parallel import Shard, Whole


class Transformer:
    """One rank's part of a decoder. It takes its buffers from `arena`, and allocates nothing later.

    A step is `embed`, `forward`, `final_norm` and `lm_head`. All ranks make the same calls, except that
    `final_norm` needs no other rank.

    Args:
        max_tokens, max_batch_size: the most tokens and sequences in a step.
        max_logits: the most rows that `lm_head` is given at once.
        data_group: the ranks that share the model, for the device's collectives alone.

    Attributes:
        residual: the residual stream, [max_tokens, hidden]. A step works in its first rows.
        cache_specs: one for each layer that caches, in the order of `bind_caches`.
        vocab, padded_vocab: the ids, and the columns of a row of logits.
        collectives: None unless the model is split over ranks.
    """

    def __init__(
        self,
        weights: ModelWeights,
        device: Device,
        arena: Arena,
        *,
        max_tokens: int,
        max_batch_size: int,
        max_logits: int,
        data_group: HostComm,
    ) -> None:
        shape, dtype = weights.shape, weights.embedding.dtype
        ranks, own_ids = data_group.n_ranks, len(weights.embedding)
        self._weights, self._device = weights, device
        self.vocab, self.padded_vocab = shape.vocab, round_up(own_ids, 64) * ranks
        self.collectives = None
        if ranks > 1:
            self.collectives = device.collectives(data_group, arena, gather_shape=(max_logits, self.padded_vocab))
        self._ops = ops = device.model_ops(shape, arena, max_tokens=max_tokens, max_rows=max_batch_size)
        attention_ops = device.attention_ops(weights.attention_shape, arena, max_rows=max_batch_size)
        self.split_policy, self.max_graph_tokens = attention_ops.split_policy, ops.max_graph_tokens
        self._part = part = Whole(ops)
        if self.collectives:
            self._part = part = Shard(
                ops, self.collectives, arena, rank=data_group.rank, logits_shape=(max_logits, own_ids)
            )
        self.residual = arena.empty((max_tokens, shape.hidden), dtype)
        self._attention = UnifiedAttentionLayer(
            ops, attention_ops, part, shape, weights.rope, arena, dtype=dtype, max_tokens=max_tokens
        )
        self._ffn = FFN(ops, part, shape, arena, dtype=dtype, max_tokens=max_tokens)
        self._next_norms = [*(layer.attention_norm for layer in weights.layers[1:]), None]
        block_bytes = device.kv_block_bytes(weights.attention_shape)
        self.cache_specs = tuple(PagedCacheSpec(block_bytes, layer.attention.window) for layer in weights.layers)
        self._caches: list[tuple[int, Array]] = []

    def bind_caches(self, caches: Sequence[LayerCache]) -> None:
        """Give the layers their memory: one entry for each of `cache_specs`."""
        self._caches = [(cache.group, cache.blocks) for cache in caches]

    def embed(
        self, plan: StepPlan, history: Array, input_embeddings: Sequence[tuple[slice, Array | None]] = ()
    ) -> Array:
        """The residual stream at the start of a step: each token's id is looked up in its slot's history.

        Args:
            input_embeddings: runs of the step's tokens, with the caller's rows that replace their embeddings.
                One rank has the rows, and the others give None.
        """
        x, table = self.residual[: len(plan.tokens)], self._weights.embedding
        self._part.embed(plan, history, table, out=x)
        for tokens, rows in input_embeddings:
            if rows is None:
                self._part.embed_nothing(plan, tokens, history, table, out=x[tokens])
            else:
                self._device.copy(rows, out=x[tokens])
        self._part.total(x)
        return x

    def forward(self, x: Array, plans: Sequence[StepPlan]) -> None:
        """Run every layer over what `embed` gave, in place. `plans` has one plan for each cache group."""
        self._attention.prepare(plans[0])
        for layer, (group, cache), next_norm in zip(self._weights.layers, self._caches, self._next_norms, strict=True):
            self._attention.forward(x, layer, cache, plans[group])
            self._ffn.forward(x, layer, plans[0], next_norm)

    def final_norm(self, x: Array, *, out: Array, samples: Array | None = None) -> None:
        """The last hidden states of rows of `residual`: of all of `x`, or of the tokens that `samples` names."""
        self._ops.normalize(x, self._weights.final_norm, out=out, samples=samples)

    def lm_head(self, hidden: Array, *, out: Array) -> None:
        """All the logits of last hidden states, on every rank. `out` is float32 [rows, padded_vocab]."""
        self._part.project_head(hidden, self._weights.head, out=out)
