"""Penalties and filters by their definitions, and a comparison of two runs that forgives only rounding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tests.support.oracle import LOGIT_TOLERANCE, Checkpoint, log_softmax
from tmcy import GenerationConfig
from tmcy.backend.reference.philox import gumbel_noise


def penalized(logits: np.ndarray, prompt: Sequence[int], output: Sequence[int], config: GenerationConfig) -> np.ndarray:
    scores, seen = logits.astype(np.float64), list({*prompt, *output})
    scores[seen] *= config.repetition_penalty ** -np.sign(scores[seen])
    for token, count in Counter(output).items():
        scores[token] -= config.presence_penalty + count * config.frequency_penalty
    return scores


def distribution(scores: np.ndarray, config: GenerationConfig) -> np.ndarray:
    """Each token's probability after temperature, top-k, top-p and min-p, for scores without ties."""
    order = np.argsort(-scores)[: config.top_k if config.top_k > 0 else None]
    ranked = np.exp(log_softmax(scores[order].astype(np.float64) / config.temperature))
    if config.top_p < 1:
        ranked[np.searchsorted(np.cumsum(ranked), config.top_p, side="right") + 1 :] = 0
    ranked[ranked < config.min_p * ranked[0]] = 0
    probabilities = np.zeros(len(scores))
    probabilities[order] = ranked / ranked.sum()
    return probabilities


def agreed_length(
    checkpoint: Checkpoint,
    prompt: Sequence[int],
    config: GenerationConfig,
    ours: Sequence[int],
    theirs: Sequence[int],
    device: str,
) -> int:
    """How many tokens two runs of one request share.

    On the CPU they must be equal. On the GPU, batching changes rounding, so they may part where the
    oracle finds the two tokens tied, or one of them at the edge of a filter.
    """
    if device == "cpu" or ours == theirs:
        assert ours == theirs
        return len(ours)
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    assert at is not None, f"one run stopped early: {ours} and {theirs}"
    pair, tolerance = np.array([ours[at], theirs[at]]), LOGIT_TOLERANCE[device] * config.repetition_penalty
    scores = penalized(checkpoint.logits([*prompt, *ours[:at]])[-1], prompt, ours[:at], config)
    merits = scores[pair]
    if not config.greedy:
        kept, ranked = np.count_nonzero(distribution(scores, config)), np.sort(scores)[::-1]
        if kept < len(scores) and np.abs(merits[:, None] - ranked[kept - 1 : kept + 1]).min() <= tolerance:
            return at
        merits = merits + config.temperature * gumbel_noise(pair, len(prompt) + at, config.random_seed)
    assert abs(merits[0] - merits[1]) <= tolerance, (
        f"token {at} is {pair[0]} or {pair[1]}, and they do not tie: {merits}"
    )
    return at
