"""EAGLE's way of drafting, which MTP layers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Norm, Operand
from tmcy.core.keys import PLANS
from tmcy.core.tensor_map import TensorMap
from tmcy.models.drafters.context_attention import ContextAttentionBlock
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.passes import DraftPasses
from tmcy.models.layers.embedding import EmbeddingBlock
from tmcy.models.transformer import LayerHooks, Transformer
from tmcy.models.weights.model_weights import ModelWeights


class EagleDrafter(ABC):
    """Position t pairs a state with token t + 1, and predicts token t + 2.

    Where the target has computed the position, the state comes from the target. Beyond that it is the
    drafter's own output at the position before. A step computes its positions again from the target's
    states, so the cache never keeps what was only guessed. Then each draft takes a pass of one token a row.

    Args:
        weights: the first layer has `ContextAttention` if it is the only one.
        norms: of the two halves of a pair: the token's embedding, and the state.
        norm_output: the state that a later draft starts from has had the final norm.
    """

    layer_hooks: LayerHooks

    def __init__(
        self,
        weights: ModelWeights,
        target: Target,
        embedding: EmbeddingBlock,
        norms: tuple[Norm, Norm],
        *,
        norm_output: bool,
    ) -> None:
        self._target, self._passes = target, DraftPasses(weights, target)
        self._embedding, self._norms, self._norm_output = embedding, norms, norm_output
        (tokens, hidden), dtype = self._passes.model.residual.shape, target.model.residual.dtype
        self._state, self._embedded, self._pair = (
            target.arena.empty((tokens, width), dtype) for width in (hidden, hidden, 2 * hidden)
        )
        first = weights.decoder.branches[0].block
        self._only_attention = first if isinstance(first, ContextAttentionBlock) else None
        self.model: Transformer | None = self._passes.model

    def draft(self, count: int, env: TensorMap) -> None:
        passes, state = self._passes, self._state[: len(env[PLANS][0].tokens)]
        self._read_target(out=state)
        self._fill_cache(state, env[PLANS])
        for index in range(count):
            plans = passes.plan(env, count, index=index, shift=1)
            rows = len(samples := plans[0].samples)
            if index == 0:  # that of the position before the newest token
                passes.model.ops.gather(self._state, samples, out=(state := passes.hidden[:rows]))
            self._forward(state, plans)
            passes.sample(passes.logits(rows), samples, env)
            state = (passes.hidden if self._norm_output else passes.model.residual)[:rows]

    @abstractmethod
    def _read_target(self, *, out: Array) -> None:
        """Write the state of each of the step's tokens, from what `layer_hooks` have kept."""

    @abstractmethod
    def _begin_stream(self, state: Array, pair: Array, *, out: Array) -> Operand:
        """Write the residual stream, where `state` may lie, and return what the first layer's attention reads."""

    def _fill_cache(self, state: Array, plans: Sequence[StepPlan]) -> None:
        """A single layer's keys and values follow from its input, which spares it the rest."""
        if self._only_attention is None:
            return self._forward(state, plans)
        x, model = self._first_input(state, plans[0]), self._passes.model
        return self._only_attention.write_context(x, model.begin_step(model.residual[: len(state)], plans))

    def _forward(self, state: Array, plans: Sequence[StepPlan]) -> None:
        model = self._passes.model
        model.forward(model.residual[: len(state)], plans, first_input=self._first_input(state, plans[0]))

    def _first_input(self, state: Array, plan: StepPlan) -> Operand:
        model, target = self._passes.model, self._target
        embedded, pair, residual = (buffer[: len(state)] for buffer in (self._embedded, self._pair, model.residual))
        self._embedding.forward(model.ops, target.device, model.collectives, plan, target.next_ids, (), out=embedded)
        for part, half in enumerate((embedded, state)):
            target.draft_ops.place(half, out=pair, part=part, norm=self._norms[part])
        return self._begin_stream(state, pair, out=residual)
