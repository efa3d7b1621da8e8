"""The least time in which an H100 could do a job.

Prefill is bound by arithmetic and decode by memory. Each decode step reads the weights once, and every running
request's cache. Of a mixture it reads the experts that its tokens would meet if routing were even. So for several
requests on such a model this is an estimate, which an uneven router can beat.
"""

from __future__ import annotations

import numpy as np

from tmcy.backend.attention import AttentionShape
from tmcy.backend.deltanet import DeltaNetShape
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.quantized import Fp4, Fp8, Int4, WeightFormat
from tmcy.benchmark.workloads import Workload
from tmcy.models.config import ModelConfig
from tmcy.models.decoder import Decoder
from tmcy.models.layers.dense_and_experts import DenseAndExperts
from tmcy.models.layers.experts import Experts

FLOPS = 790e12  # twice that for FP8 projections
BYTES_PER_SECOND = 3.2e12


def roofline(config: ModelConfig, job: Workload) -> float | None:
    """None for a job with shared prefixes or with arrivals over time."""
    if job.prefix or job.rate:
        return None
    shape, declared = config.shape, Decoder.build(config).declared
    format = config.quantization.encodings[0].format if config.quantization else None
    active = config.layers * declared.gemm_shapes(config.layers, shape.vocab).layer_weights
    prompts, outputs = np.array(job.requests, float).T
    steps = np.arange(1, outputs.max())[:, None]
    running = steps < outputs

    operations = (active if isinstance(format, Fp8) else 2 * active) * prompts.sum()
    weights = active + _further_experts(config, running.sum(axis=1))
    nbytes = (_bytes_per_weight(format) * weights + 2 * shape.vocab * shape.hidden).sum()
    for cache, window in declared.caches:
        if isinstance(cache, DeltaNetShape):
            nbytes += 4 * cache.value_heads * cache.key_dim * cache.value_dim * running.sum()
            continue
        seen = np.minimum(prompts, window or np.inf)
        operations += _operations_per_pair(cache) * (seen * (prompts - seen / 2)).sum()
        nbytes += _bytes_per_token(cache) * (running * np.minimum(prompts + steps, window or np.inf)).sum()
    return float(operations / FLOPS + nbytes / BYTES_PER_SECOND)


def _further_experts(config: ModelConfig, tokens: np.ndarray) -> np.ndarray:
    """The weights that steps of so many tokens meet, beyond those of one token."""
    weights = np.zeros(len(tokens))
    for layer in config.spec.layers:
        if isinstance(ffn := layer.ffn.experts if isinstance(layer.ffn, DenseAndExperts) else layer.ffn, Experts):
            experts, chosen = ffn.routing.experts, ffn.routing.top_k
            met = experts * (1 - (1 - chosen / experts) ** tokens)
            weights += (met - chosen) * 3 * ffn.expert.width * config.shape.hidden
    return weights


def _bytes_per_weight(format: WeightFormat | None) -> float:
    if isinstance(format, Int4 | Fp4):
        return 0.5 + (2.5 if isinstance(format, Int4) else 1) / format.group
    return 1 if format else 2


def _operations_per_pair(cache: AttentionShape | LatentShape) -> int:
    """For one query token and one key token. A latent counts as expanded, which is the cheaper way."""
    if isinstance(cache, LatentShape):
        return 2 * cache.heads * (cache.key_dim + cache.rotary_dim + cache.value_dim)
    return 4 * cache.heads * cache.head_dim


def _bytes_per_token(cache: AttentionShape | LatentShape) -> int:
    if isinstance(cache, LatentShape):
        return 2 * cache.cell_dim
    return 2 * cache.kv_heads * (cache.head_dim * cache.kv_bits // 8 + (4 if cache.kv_bits < 16 else 0))
