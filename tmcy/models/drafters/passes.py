"""What drafters that run a model once for each draft have in common."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tmcy.backend.layouts import DECODE_WORK, SAMPLE, SAMPLED_TOKEN, TOKEN, Array, StepPlan
from tmcy.core.keys import PLANS, ROWS
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FEATURES
from tmcy.models.drafters.drafter import Target
from tmcy.models.transformer import Transformer
from tmcy.models.weights.model_weights import ModelWeights


class DraftPasses:
    """A drafter's model, the plans of its passes, and the way from its hidden states to drafts.

    Drafts are sampled with the request's own settings and the noise that the target will use at that
    position. So two models that agree on a distribution also agree on the token.
    """

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        rows, arena = len(target.state.history), target.arena
        self.model = Transformer(
            weights,
            target.device,
            arena,
            max_tokens=len(target.model.residual),
            max_batch_size=rows,
            max_logits=rows,
            max_query_tokens=1 + target.max_drafts,
            collectives=target.model.collectives,
        )
        self._target, self._split = target, self.model.split_policy
        self._tokens, self._samples, self._sampled = (
            arena.empty((rows, record.itemsize // 4), np.int32) for record in (TOKEN, SAMPLE, SAMPLED_TOKEN)
        )
        self._work = arena.empty((rows + self._split.items, DECODE_WORK.itemsize // 4), np.int32)
        self._hidden = arena.empty((rows, self.model.residual.shape[1]), self.model.residual.dtype)
        self._cutoffs = arena.empty((rows,), np.float32)
        self._own_logits = self._logits = arena.empty((rows, self.model.padded_vocab), np.float32)
        self._sources = weights.decoder.head.sources
        if self._sources is not None:
            self._logits = arena.empty((rows, target.model.padded_vocab), np.float32)

    def plan(self, env: TensorMap, *, index: int, shift: int) -> list[StepPlan]:
        """The plans of the pass for one draft: see `DraftOps.plan_pass`."""
        rows, step = env[ROWS][:-1], env[PLANS][0]  # the last row is never a sequence's
        work = self._work[: len(rows) * max(1, self._split.items // len(rows))]
        plan = StepPlan(self._tokens[: len(rows)], work, step.prefill_work[:0], None, self._samples[: len(rows)])
        self._target.draft_ops.plan_pass(
            rows, step, self._target.state, self._split, index=index, shift=shift, out=plan
        )
        return [replace(plan, blocks=group.blocks) for group in env[PLANS]]

    def sample(self, samples: Array, env: TensorMap) -> Array:
        """Draft a token from each sample's row of the residual stream. Returns those rows after the final norm."""
        rows, ops, state = len(samples), self._target.sampling_ops, self._target.state
        hidden, logits, sampled = self._hidden[:rows], self._logits[:rows], self._sampled[:rows]
        self.model.final_norm(self.model.residual, out=hidden, samples=samples)
        self.model.lm_head(hidden, out=self._own_logits[:rows])
        if self._sources is not None:
            self._target.draft_ops.map_logits(self._own_logits[:rows], self._sources, out=logits)
        if env[FEATURES].processed:
            ops.process(logits, samples, state, None, out=logits)
        ops.sample(logits, samples, state, sampled=sampled, cutoffs=self._cutoffs[:rows])
        self._target.draft_ops.write_drafts(samples, sampled, state)
        return hidden
