"""EAGLE-3: a layer that drafts from the target's own hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Linear, Norm, Normed, Store
from tmcy.core.keys import PLANS
from tmcy.core.tensor_map import TensorMap
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.features import FeatureInput, Features
from tmcy.models.drafters.passes import DraftPasses
from tmcy.models.layers.embedding import EmbeddingBlock
from tmcy.models.transformer import Transformer
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.model_weights import ModelWeights


@dataclass(frozen=True)
class Eagle3Input(FeatureInput):
    """What makes the first layer's input.

    Attributes:
        norm_before_fc, fc_norm: the features get one norm together, or one each.
        norm_before_residual: the stream starts as the normed state.
        norm_output: the state that a later draft starts from has had the final norm.
    """

    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    def build(self, weights: WeightBuilder, module: str, *, std: float) -> Eagle3InputBlock:
        norm, count, width = partial(self.build_norm, weights), len(self.feature_layers), self.feature_width
        return Eagle3InputBlock(
            self,
            *self.build_table(weights, module, std),
            fc=self.build_fc(weights),
            feature_norms=[norm(f"fc_norm.{index}", width) for index in range(count)] if self.fc_norm else [],
            fc_input_norm=norm("input_norm", count * width) if self.norm_before_fc else None,
            embedding_norm=norm("layers.0.input_layernorm"),
            state_norm=norm("layers.0.hidden_norm"),
        )


@dataclass(frozen=True)
class Eagle3InputBlock(EmbeddingBlock):
    spec: Eagle3Input
    fc: Linear
    feature_norms: Sequence[Norm]
    fc_input_norm: Norm | None
    embedding_norm: Norm
    state_norm: Norm


class Eagle3:
    """Position t pairs a state with token t + 1, and predicts token t + 2.

    Where the target has computed the position, the state is fc(features). Beyond that it is the
    drafter's own output at the position before. A step computes its positions again from the target's
    features, so the cache never keeps what was only guessed.
    """

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        block = weights.decoder.embedding
        assert isinstance(block, Eagle3InputBlock)
        self._input, self._target, self._passes = block, target, DraftPasses(weights, target)
        self._embedding = block.spec.embedding(block, target)
        self._features = Features(block.spec, target, block.feature_norms)
        (tokens, hidden), dtype = self._passes.model.residual.shape, target.model.residual.dtype
        self._state, self._embedded, self._pair = (
            target.arena.empty((tokens, width), dtype) for width in (hidden, hidden, 2 * hidden)
        )
        self.model: Transformer | None = self._passes.model
        self.layer_hooks = self._features.layer_hooks

    def draft(self, count: int, env: TensorMap) -> None:
        passes, model, block, tokens = self._passes, self._passes.model, self._input, len(env[PLANS][0].tokens)
        features, state = self._features.rows[:tokens], self._state[:tokens]
        model.ops.project(
            Normed(features, block.fc_input_norm) if block.fc_input_norm else features, block.fc, Store(state)
        )
        self._forward(state, env[PLANS])
        for index in range(count):
            plans = passes.plan(env, count, index=index, shift=1)
            samples = plans[0].samples
            if index:
                self._forward(state, plans)
            passes.sample(passes.logits(samples), samples, env)
            state = (passes.hidden if block.spec.norm_output else self._state)[: len(samples)]
            if not block.spec.norm_output and index + 1 < count:
                self._target.draft_ops.place(model.residual, out=state, samples=samples)

    def _forward(self, state: Array, plans: Sequence[StepPlan]) -> None:
        model, block, target, place = self._passes.model, self._input, self._target, self._target.draft_ops.place
        embedded, pair, residual = (buffer[: len(state)] for buffer in (self._embedded, self._pair, model.residual))
        self._embedding.forward(
            model.ops, target.device, model.collectives, plans[0], target.next_ids, (), out=embedded
        )
        place(embedded, out=pair, part=0, norm=block.embedding_norm)
        place(state, out=pair, part=1, norm=block.state_norm)
        place(state, out=residual, norm=block.state_norm if block.spec.norm_before_residual else None)
        model.forward(residual, plans, first_input=pair)
