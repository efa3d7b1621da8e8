"""What drafters that run a model have in common."""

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

    Args:
        drafts: the most that one pass gives a row.

    Attributes:
        max_rows: the most sequences in a pass.
        hidden: in its first rows, what the latest `logits` were made from.
    """

    def __init__(self, weights: ModelWeights, target: Target, drafts: int = 1) -> None:
        slots, arena, head = len(target.state.history), target.arena, weights.decoder.lm_head
        self.max_rows = min(slots, target.max_samples // 2)
        samples = min(slots * drafts, target.max_samples * drafts // (drafts + 1))
        self.model = Transformer(
            weights,
            target.device,
            arena,
            max_tokens=len(target.model.residual),
            max_batch_size=slots,
            max_logits=samples,
            max_query_tokens=1 + target.max_drafts,
            collectives=target.model.collectives,
        )
        self._target, self._split = target, self.model.split_policy
        self._head_model = target.model if head.spec.borrowed else self.model
        self._tokens, self._samples, self._sampled = (
            arena.empty((target.max_samples, record.itemsize // 4), np.int32)
            for record in (TOKEN, SAMPLE, SAMPLED_TOKEN)
        )
        self._work = arena.empty((slots + self._split.items, DECODE_WORK.itemsize // 4), np.int32)
        self.hidden = arena.empty((samples, self.model.residual.shape[1]), self.model.residual.dtype)
        self._cutoffs = arena.empty((samples,), np.float32)
        self._logits, self._sources = arena.empty((samples, self._head_model.padded_vocab), np.float32), head.sources
        if self._sources is not None:
            self._mapped = arena.empty((samples, target.model.padded_vocab), np.float32)

    def plan(self, env: TensorMap, count: int, *, index: int, shift: int) -> list[StepPlan]:
        """The plans of the pass for one of `count` drafts: see `DraftOps.plan_pass`."""
        rows, target = self._rows(env, count), self._target
        plans = self._empty_plans(env, len(rows), tokens=1, samples=1)
        target.draft_ops.plan_pass(
            rows, env[PLANS][0], target.state, self._split, index=index, shift=shift, out=plans[0]
        )
        return plans

    def plan_block(self, env: TensorMap, count: int, *, tokens: int, mask_id: int) -> list[StepPlan]:
        """The plans of one pass for all `count` drafts, with that many `tokens` a row: see `DraftOps.plan_block`."""
        rows, target = self._rows(env, count), self._target
        plans = self._empty_plans(env, len(rows), tokens=tokens, samples=count)
        target.draft_ops.plan_block(rows, target.state, self._split, count=count, mask_id=mask_id, out=plans[0])
        return plans

    def logits(self, rows: int, samples: Array = None) -> Array:
        """Those of the first rows of the residual stream, or of each sample's row, over the drafter's own ids."""
        hidden, logits, stream = self.hidden[:rows], self._logits[:rows], self.model.residual
        self.model.final_norm(stream[:rows] if samples is None else stream, out=hidden, samples=samples)
        self._head_model.lm_head(hidden, out=logits)
        return logits

    def sample(self, logits: Array, samples: Array, env: TensorMap) -> None:
        """Write a draft for each sample. It may overwrite `logits`."""
        rows, ops, state = len(samples), self._target.sampling_ops, self._target.state
        if self._sources is not None:
            self._target.draft_ops.map_logits(logits, self._sources, out=self._mapped[:rows])
            logits = self._mapped[:rows]
        if env[FEATURES].processed:
            ops.process(logits, samples, state, None, out=logits)
        ops.sample(
            logits, samples, state, sampled=self._sampled[:rows], cutoffs=self._cutoffs[:rows], all_cutoffs=False
        )
        self._target.draft_ops.write_drafts(samples, self._sampled[:rows], state)

    def _rows(self, env: TensorMap, count: int) -> Array:
        """The step's rows that may be a sequence's. Those come first, and a bucket's last row never is."""
        return env[ROWS][:-1][: self._target.max_samples // (1 + count)]

    def _empty_plans(self, env: TensorMap, rows: int, *, tokens: int, samples: int) -> list[StepPlan]:
        """With that many tokens and samples for each row. They differ only in their block tables."""
        work, no_prefill = self._work[: rows * max(1, self._split.items // rows)], env[PLANS][0].prefill_work[:0]
        plan = StepPlan(self._tokens[: rows * tokens], work, no_prefill, None, self._samples[: rows * samples], tokens)
        return [replace(plan, blocks=group.blocks) for group in env[PLANS]]
