"""DSpark's Markov head, through which each draft of a block depends on the one before it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, ModelOps, Store
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.tensors import WIDTH_UNIT, Part, Share
from tmcy.models.drafters.drafter import Target
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class MarkovHead:
    """Adds W₂ W₁[previous id] to the logits. Every rank holds all of both.

    Attributes:
        vocab, own_vocab: the target's ids, which W₁ takes, and the drafter's, which W₂ gives.
    """

    rank: int
    vocab: int
    own_vocab: int

    def build(self, weights: WeightBuilder) -> MarkovWeights:
        module, columns = "model.markov_head.markov_w", Share(0, self.rank, round_up(self.rank, WIDTH_UNIT))
        w1 = Part(f"{module}1", (self.vocab, self.rank), Share.whole(self.vocab), columns)
        w2 = Part(f"{module}2", (self.own_vocab, self.rank), Share.whole(self.own_vocab), columns)
        return MarkovWeights(weights.table(w1, std=0.02), weights.head(w2, None), self)


@dataclass(frozen=True)
class MarkovWeights:
    w1: Array
    w2: Linear
    spec: MarkovHead


class MarkovBias:
    """Runs a Markov head for up to `max_rows` samples at once."""

    def __init__(self, weights: MarkovWeights, ops: ModelOps, target: Target, max_rows: int) -> None:
        self._weights, self._ops, self._target = weights, ops, target
        self._previous = target.arena.empty((max_rows, weights.w1.shape[1]), weights.w1.dtype)
        self._terms = target.arena.empty((max_rows, round_up(weights.spec.own_vocab, WIDTH_UNIT)), np.float32)

    def add(self, samples: Array, *, logits: Array) -> None:
        """The id before each sample must be in its history."""
        previous, terms, draft_ops = self._previous[: len(samples)], self._terms[: len(samples)], self._target.draft_ops
        draft_ops.embed_previous(samples, self._target.state, self._weights.w1, out=previous)
        self._ops.project(previous, self._weights.w2, Store(terms))
        draft_ops.add_logits(terms, out=logits)
