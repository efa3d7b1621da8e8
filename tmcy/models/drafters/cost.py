"""What steps cost, by a model of an H100. Only the ratios matter, and they are much the same on other GPUs."""

from __future__ import annotations

import math

import numpy as np

from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.backend.quantized import Fp8
from tmcy.core.speculative_config import BLOCK_METHODS, SpeculativeConfig
from tmcy.models.drafters.dflash import DFlashInputBlock
from tmcy.models.drafters.drafter import Target
from tmcy.models.weights.model_weights import ModelWeights
from tmcy.runtime.draft_policy import DraftPolicy

_BYTES_PER_SECOND = 3.0e12
_MULTIPLY_ADDS_PER_SECOND = 3.0e14
_LAYER_SECONDS = 1e-5  # the kernels' latencies
_TOKEN_SECONDS_PER_LAYER = 5e-8


def draft_policy(config: SpeculativeConfig, target: Target, drafter: ModelWeights | None) -> DraftPolicy:
    """A block drafter makes one pass over the newest token and the drafts. The others make a pass for each draft."""
    sizes, drafts = np.arange(target.max_samples + 1), np.arange(target.max_drafts + 1)[:, None]
    if drafter is None:
        lookahead, draft_seconds = 0, 0.0 * drafts * sizes
    elif config.method in BLOCK_METHODS:
        lookahead, draft_seconds = 1 + target.max_drafts, (drafts > 0) * _pass_seconds(drafter, (1 + drafts) * sizes)
        if isinstance(front := drafter.decoder.embedding, DFlashInputBlock) and (markov := front.spec.markov):
            draft_seconds += drafts * (_LAYER_SECONDS + 2 * markov.own_vocab * markov.rank / _BYTES_PER_SECOND)
    else:
        lookahead, draft_seconds = target.max_drafts, drafts * _pass_seconds(drafter, sizes)
    return DraftPolicy(
        target.max_drafts,
        lookahead=lookahead,
        adaptive=config.adaptive,
        verify_seconds=_pass_seconds(target.weights, sizes).tolist(),
        draft_seconds=draft_seconds.tolist(),
        context_seconds=sum(spec.block_bytes for spec in target.model.cache_specs) / BLOCK_TOKENS / _BYTES_PER_SECOND,
    )


def _pass_seconds(weights: ModelWeights, tokens: np.ndarray) -> np.ndarray:
    """One rank's time for its weights: reading those that any token meets, and multiplying, which partly overlap."""
    decoder, layers = weights.decoder, weights.config.layers
    declared, head = decoder.declared, decoder.lm_head.own_ids * weights.config.shape.hidden
    table = 0 if decoder.embedding.table is None or decoder.lm_head.spec.tied else decoder.embedding.table.size
    plain = sum(math.prod(array.shape) for array in declared.plain) - table + head * decoder.lm_head.spec.borrowed
    count = plain + sum(math.prod(matrix.shape) for matrix in declared.packed)
    nbytes = 2 * plain + sum(
        math.prod(matrix.shape) * (1 if isinstance(matrix.format, Fp8) else 0.5) for matrix in declared.packed
    )
    active = min(count, declared.gemm_shapes(layers, 0).layer_weights * layers + head)
    reading = nbytes * (1 - (1 - active / count) ** tokens) / _BYTES_PER_SECOND
    latency = layers * (_LAYER_SECONDS + tokens * _TOKEN_SECONDS_PER_LAYER)
    return latency + np.hypot(reading, tokens * active / _MULTIPLY_ADDS_PER_SECOND)
