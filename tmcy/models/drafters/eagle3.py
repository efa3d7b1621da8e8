"""EAGLE-3: a layer that drafts from the target's own hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm, Normed, Operand, Store
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.eagle import EagleDrafter
from tmcy.models.drafters.features import FeatureInput, Features
from tmcy.models.layers.embedding import EmbeddingBlock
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


class Eagle3(EagleDrafter):
    """The target's state is fc(features). Attention reads the pair, and the stream starts as the state."""

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        block = weights.decoder.embedding
        assert isinstance(block, Eagle3InputBlock)
        spec, norms = block.spec, (block.embedding_norm, block.state_norm)
        super().__init__(weights, target, spec.embedding(block, target), norms, norm_output=spec.norm_output)
        self._input, self._features = block, Features(spec, target, block.feature_norms)
        self.layer_hooks = self._features.layer_hooks

    def _read_target(self, *, out: Array) -> None:
        features, norm = self._features.rows[: len(out)], self._input.fc_input_norm
        self._passes.model.ops.project(Normed(features, norm) if norm else features, self._input.fc, Store(out))

    def _begin_stream(self, state: Array, pair: Array, *, out: Array) -> Operand:
        norm = self._input.state_norm if self._input.spec.norm_before_residual else None
        self._target.draft_ops.place(state, out=out, norm=norm)
        return pair
