"""What steps cost, by a model of an H100. Only the ratios matter, and they are much the same on other GPUs."""

from __future__ import annotations

import math

import numpy as np

from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.backend.quantized import Fp8
from tmcy.core.speculative_config import SpeculativeConfig
from tmcy.models.transformer import Transformer
from tmcy.models.weights.model_weights import ModelWeights
from tmcy.runtime.draft_policy import DraftPolicy

_BYTES_PER_SECOND = 3.0e12
_MULTIPLY_ADDS_PER_SECOND = 3.0e14
_LAYER_SECONDS = 1e-5  # the kernels' latencies
_TOKEN_SECONDS_PER_LAYER = 5e-8


def draft_policy(
    config: SpeculativeConfig, target: ModelWeights, model: Transformer, drafter: ModelWeights | None, max_samples: int
) -> DraftPolicy:
    assert config.num_speculative_tokens
    tokens = np.arange(max_samples + 1)
    return DraftPolicy(
        config.num_speculative_tokens,
        lookahead=config.num_speculative_tokens if drafter else 0,
        adaptive=config.adaptive,
        verify_seconds=_pass_seconds(target, tokens).tolist(),
        draft_seconds=(_pass_seconds(drafter, tokens) if drafter else np.zeros(len(tokens))).tolist(),
        context_seconds=sum(spec.block_bytes for spec in model.cache_specs) / BLOCK_TOKENS / _BYTES_PER_SECOND,
    )


def _pass_seconds(weights: ModelWeights, tokens: np.ndarray) -> np.ndarray:
    """One rank's time for its weights: reading those that any token meets, and multiplying, which partly overlap."""
    decoder, layers = weights.decoder, weights.config.layers
    declared, head = decoder.declared, math.prod(decoder.head.linear.weight.shape)
    table = 0 if decoder.embedding.table is None or decoder.head.spec.tied else decoder.embedding.table.size
    plain = sum(math.prod(array.shape) for array in declared.plain) - table
    count = plain + sum(math.prod(matrix.shape) for matrix in declared.packed)
    nbytes = 2 * plain + sum(
        math.prod(matrix.shape) * (1 if isinstance(matrix.format, Fp8) else 0.5) for matrix in declared.packed
    )
    active = min(count, declared.gemm_shapes(layers, 0).layer_weights * layers + head)
    reading = nbytes * (1 - (1 - active / count) ** tokens) / _BYTES_PER_SECOND
    latency = layers * (_LAYER_SECONDS + tokens * _TOKEN_SECONDS_PER_LAYER)
    return latency + np.hypot(reading, tokens * active / _MULTIPLY_ADDS_PER_SECOND)
