"""DFlash and DSpark: a few layers that draft a block of tokens in one pass, from the target's hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tmcy.backend.layouts import StepPlan
from tmcy.backend.model_ops import Linear, Norm, Store
from tmcy.core.keys import PLANS
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FEATURES
from tmcy.models.drafters.context_attention import ContextAttentionBlock
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.features import FeatureInput, Features
from tmcy.models.drafters.markov import MarkovBias, MarkovHead, MarkovWeights
from tmcy.models.drafters.passes import DraftPasses
from tmcy.models.layers.embedding import EmbeddingBlock
from tmcy.models.transformer import Transformer
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.model_weights import ModelWeights


@dataclass(frozen=True)
class DFlashInput(FeatureInput):
    """What the drafter has besides its layers and its LM head.

    Attributes:
        mask_id: the token that stands for each one that is yet to be drafted.
        max_drafts: those of the block that it was trained with.
        from_anchor: each token of a block predicts the next position. Otherwise each mask predicts its own.
    """

    mask_id: int = 0
    max_drafts: int = 0
    from_anchor: bool = False
    markov: MarkovHead | None = None

    def build(self, weights: WeightBuilder, module: str, *, std: float) -> DFlashInputBlock:
        return DFlashInputBlock(
            self,
            *self.build_table(weights, module, std),
            fc=self.build_fc(weights),
            context_norm=self.build_norm(weights, "hidden_norm"),
            markov=self.markov.build(weights) if self.markov else None,
        )


@dataclass(frozen=True)
class DFlashInputBlock(EmbeddingBlock):
    spec: DFlashInput
    fc: Linear
    context_norm: Norm
    markov: MarkovWeights | None


class DFlash:
    """For each position that the target computes, every layer caches the key and value of norm(fc(features)).

    One pass then runs a block, which is the newest token (the anchor) and masks, against that cache. The block's own
    keys and values lie beyond the target's positions, so later steps overwrite them.
    """

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        block = weights.decoder.embedding
        assert isinstance(block, DFlashInputBlock)
        self._input, self._target, self._passes = block, target, DraftPasses(weights, target, target.max_drafts)
        self._embedding, self._features = block.spec.embedding(block, target), Features(block.spec, target)
        blocks = (branch.block for branch in weights.decoder.branches)
        self._attentions = [each for each in blocks if isinstance(each, ContextAttentionBlock)]
        self._markov = block.markov and MarkovBias(block.markov, self._passes.model.ops, target, self._passes.max_rows)
        self.model: Transformer | None = self._passes.model
        self.layer_hooks = self._features.layer_hooks

    def draft(self, count: int, env: TensorMap) -> None:
        self._write_context(env[PLANS])
        if not count:
            return
        passes, spec, target = self._passes, self._input.spec, self._target
        plans = passes.plan_block(env, count, tokens=count + (not spec.from_anchor), mask_id=spec.mask_id)
        model, samples = passes.model, plans[0].samples
        x = model.residual[: len(plans[0].tokens)]
        self._embedding.forward(model.ops, target.device, model.collectives, plans[0], target.state.history, (), out=x)
        model.forward(x, plans)
        logits = passes.logits(len(samples), samples)

        in_turn = self._markov or env[FEATURES].processed  # these read the earlier drafts
        rows = len(samples) // count if in_turn else len(samples)
        for run in (slice(start, start + rows) for start in range(0, len(samples), rows)):
            if self._markov:
                self._markov.add(samples[run], logits=logits[run])
            passes.sample(logits[run], samples[run], env)

    def _write_context(self, plans: Sequence[StepPlan]) -> None:
        model, tokens = self._passes.model, len(plans[0].tokens)
        context = model.ops.project(self._features.rows[:tokens], self._input.fc, Store(model.residual[:tokens]))
        model.ops.normalize(context, self._input.context_norm, out=context)
        step = model.begin_step(context, plans)
        for attention in self._attentions:
            attention.write_context(context, step)
