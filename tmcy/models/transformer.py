"""The model as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tmcy.backend.collectives import Collectives
from tmcy.backend.deltanet import DeltaNetShape
from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array, SplitPolicy, StepPlan
from tmcy.backend.model_ops import ModelOps, Normed, Operand
from tmcy.backend.pooling import PoolRun
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.tensors import WIDTH_UNIT
from tmcy.comm.host_comm import HostComm
from tmcy.core.cache_spec import LayerCache, PagedCacheSpec, RecurrentCacheSpec
from tmcy.models.heads import LMHeadBlock, PoolingHeadBlock
from tmcy.models.last_layer import LastLayer
from tmcy.models.layers.deltanet import DeltaNetBlock
from tmcy.models.step import Buffers, Step
from tmcy.models.weights.model_weights import ModelWeights

LayerHooks = Mapping[int, Callable[[Array], None]]
"""By layer, what to call with the residual stream that enters it. One past the last layer gets the result."""


class Transformer:
    """One rank's part of a decoder. It takes its buffers from `arena`, and allocates nothing later.

    A step is `embed`, `forward`, `final_norm` and `lm_head`. All ranks make the same calls, except that
    `final_norm` needs no other rank.

    Args:
        max_tokens, max_batch_size: the most tokens and sequences in a step.
        max_logits: the most rows that `lm_head` is given at once.
        max_query_tokens: the most tokens in a decoding row.
        data_group: the ranks that share the model, for the device's collectives alone.
        collectives: in place of `data_group`, those of a model with at least as many logits.

    Attributes:
        residual: the residual stream, [max_tokens, hidden]. A step works in its first rows.
        cache_specs: one for each layer that caches, in the order of `bind_caches`.
        vocab, padded_vocab: the ids, and the columns of a row of logits.
        collectives: None unless the model is split over ranks.
        ops: the model's own. `embed` and `forward` take others for a step with adapters.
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
        max_query_tokens: int = 1,
        data_group: HostComm | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        config, decoder, declared = weights.config, weights.decoder, weights.decoder.declared
        dtype = device.storage_dtype(config.shape.dtype)
        lm_head = decoder.head if isinstance(decoder.head, LMHeadBlock) else None
        own_ids = lm_head.own_ids if lm_head else len(decoder.embedding.table)
        self._decoder, self._device, self.layers = decoder, device, config.layers
        self.vocab, self.padded_vocab = config.shape.vocab, round_up(own_ids, WIDTH_UNIT) * declared.ranks
        if data_group and data_group.n_ranks > 1:
            collectives = device.collectives(data_group, arena, gather_shape=(max_logits, self.padded_vocab))
        self.collectives = collectives
        self._own_logits = arena.empty((max_logits, own_ids), np.float32) if collectives else None

        ids = max(self.vocab, lm_head.spec.target_vocab if lm_head else 0)  # a drafter meets all of its target's
        self.ops = device.model_ops(declared.gemm_shapes(config.layers, ids), arena, max_tokens=max_tokens)
        self.pooling_ops = device.pooling_ops(config.shape.dtype)
        self._attention_ops = [
            device.attention_ops(shape, arena, max_rows=max_batch_size, max_query_tokens=max_query_tokens)
            for shape in declared.attention_shapes
        ]
        self._deltanet_ops = [
            device.deltanet_ops(shape, arena, max_tokens=max_tokens) for shape in declared.deltanet_shapes
        ]
        self.max_graph_tokens = self.ops.max_graph_tokens
        self.split_policy = SplitPolicy.common([ops.split_policy for ops in self._attention_ops])
        self.cache_specs = tuple(
            RecurrentCacheSpec(self._deltanet_ops[declared.deltanet_ops(shape)].state_bytes)
            if isinstance(shape, DeltaNetShape)
            else PagedCacheSpec(device.kv_block_bytes(shape), window)
            for shape, window in declared.caches
        )
        self._caches: Sequence[LayerCache] = ()
        self._recurrent = [branch.block for branch in decoder.branches if isinstance(branch.block, DeltaNetBlock)]
        samples = min(max_logits, max_batch_size * max_query_tokens)
        self._journals = {
            block.cache: arena.empty((samples, self._deltanet_ops[block.ops].journal_bytes), np.uint8)
            for block in self._recurrent
            if max_query_tokens > 1
        }

        self.residual = arena.empty((max_tokens, config.shape.hidden), dtype)
        widest = {scratch.name: scratch for scratch in sorted(declared.scratches) if scratch.width}
        self._memory = {
            name: arena.empty((max_tokens * width,), np.float32 if float32 else dtype)
            for name, width, float32 in widest.values()
        }
        self._ropes = [
            (
                self._attention_ops[declared.attention_ops(shape)],
                rope,
                arena.empty((max_tokens, shape.rotary_dim // 2, 2), np.float32),
            )
            for rope, shape in declared.ropes
        ]
        self._norms = [*(branch.pre_norm for branch in decoder.branches), None]
        self._last_layer = LastLayer(decoder, self.residual, arena, samples)

    def bind_caches(self, caches: Sequence[LayerCache]) -> None:
        """Give the layers their memory: one entry for each of `cache_specs`."""
        self._caches = caches

    def embed(
        self,
        plan: StepPlan,
        history: Array,
        input_embeddings: Sequence[tuple[slice, Array | None]] = (),
        ops: ModelOps | None = None,
    ) -> Array:
        """The residual stream at the start of a step: each token's id is looked up in its slot's history.

        Args:
            input_embeddings: runs of the step's tokens, with the caller's rows that replace their embeddings.
                One rank has the rows, and the others give None.
        """
        x = self.residual[: len(plan.tokens)]
        self._decoder.embedding.forward(
            self.ops, self._device, self.collectives, plan, history, input_embeddings, out=x
        )
        if per_layer := self._decoder.per_layer_embedding:
            per_layer.forward(ops or self.ops, self.collectives, plan, history, x, Buffers(self._memory, len(x)))
        return x

    def forward(
        self,
        residual: Array,
        plans: Sequence[StepPlan],
        *,
        ops: ModelOps | None = None,
        layer_hooks: Sequence[LayerHooks] = (),
        first_input: Operand | None = None,
    ) -> None:
        """Run every layer over what `embed` gave, in place. `plans` has one plan for each cache group.

        Args:
            first_input: what the first mixer reads, if not the stream.
        """
        self._run_layers(self.layers, self.begin_step(residual, plans, ops), layer_hooks, first_input)

    def forward_samples(self, residual: Array, plans: Sequence[StepPlan], layer_hooks: Sequence[LayerHooks]) -> Array:
        """Like `forward`, but return only the samples' rows of the result. `residual` is left unfinished."""
        step = self.begin_step(residual, plans)
        return self._last_layer.forward(self._run_layers(self.layers - 1, step, layer_hooks), step)

    def begin_step(self, residual: Array, plans: Sequence[StepPlan], ops: ModelOps | None = None) -> Step:
        """Compute the rotary angles, and gather what the blocks need."""
        rotary = []
        for attention, rope, table in self._ropes:
            rotary.append(table[: len(residual)])
            attention.rotary(plans[0], rope, out=rotary[-1])
        return self._step(residual, plans, ops or self.ops, rotary)

    def commit(self, plans: Sequence[StepPlan], lengths: Array) -> None:
        """After sampling, take the recurrent layers through the drafts that were kept. Attention needs nothing."""
        if plans[0].max_query_tokens > 1:
            step = self._step(self.residual[: len(plans[0].tokens)], plans, self.ops, ())
            for block in self._recurrent:
                block.commit(step, lengths)

    def final_norm(self, x: Array, *, out: Array, samples: Array | None = None) -> None:
        """The last hidden states of rows of `residual`: of all of `x`, or of the tokens that `samples` names."""
        self.ops.normalize(x, self._decoder.head.norm, out=out, samples=samples)

    def lm_head(self, hidden: Array, *, out: Array) -> None:
        """All the logits of last hidden states, on every rank. `out` is float32 [rows, padded_vocab]."""
        own = None if self._own_logits is None else self._own_logits[: len(hidden)]
        self._decoder.lm_head.forward(self.ops, self.collectives, hidden, own=own, out=out)

    def pool(self, runs: Sequence[PoolRun], *, overflowed: Array) -> None:
        """Pool the last hidden states of rows of `residual`; see `PoolingOps.pool`. It needs no other rank."""
        self.pooling_ops.pool(self.residual, self._decoder.head.norm, runs, overflowed=overflowed)

    def score_head(self, vectors: Sequence[Array]) -> None:
        """See `PoolingHeadBlock.forward`. It needs no other rank."""
        assert isinstance(self._decoder.head, PoolingHeadBlock)
        self._decoder.head.forward(self.pooling_ops, vectors)

    def _run_layers(
        self, count: int, step: Step, layer_hooks: Sequence[LayerHooks], first_input: Operand | None = None
    ) -> Operand:
        """Run the first `count` layers, and return what the next would read."""
        norms = iter(self._norms)
        x = Normed(step.residual, first) if (first := next(norms)) else step.residual
        x = x if first_input is None else first_input
        for index, layer in enumerate([*self._decoder.layers[:count], []]):
            for hooks in layer_hooks:
                if index in hooks:
                    hooks[index](step.residual)
            for branch in layer:
                x = branch.forward(x, step, next(norms))
        return x

    def _step(self, residual: Array, plans: Sequence[StepPlan], ops: ModelOps, rotary: Sequence[Array]) -> Step:
        return Step(
            ops,
            self._attention_ops,
            self.collectives,
            self._caches,
            Buffers(self._memory, len(residual)),
            residual,
            plans,
            rotary,
            self._deltanet_ops,
            self._journals,
        )
