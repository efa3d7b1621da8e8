"""The least time in which an H100 could do a job with a dense model.

Prefill is bound by arithmetic and decode by memory. Each decode step reads the weights once, and
every running request's keys and values.
"""

from __future__ import annotations

from tmcy.backend.quantized import Fp8, Int4
from tmcy.benchmark.workloads import Workload
from tmcy.models.config import ModelConfig
from tmcy.models.decoder import Decoder

FLOPS = 790e12  # twice that for FP8 projections
BYTES_PER_SECOND = 3.2e12


def roofline(config: ModelConfig, job: Workload) -> float | None:
    """None for a mixture of experts, where the weights that a step reads depend on the routing.

    None too for a job with shared prefixes or with arrivals over time.
    """
    if config.has_experts or job.prefix or job.rate:
        return None
    shape, layers = config.shape, config.layers
    format = config.quantization.encodings[0].format if config.quantization else None
    queries = shape.heads * shape.head_dim
    body = layers * Decoder.build(config).declared.gemm_shapes(layers, shape.vocab).layer_weights
    bytes_per_weight = 0.5 + 2.5 / format.group if isinstance(format, Int4) else 1 if format else 2
    weight_bytes = bytes_per_weight * body + 2 * shape.vocab * shape.hidden
    head_bytes = shape.head_dim * shape.kv_bits // 8 + (4 if shape.kv_bits < 16 else 0)
    cache_bytes_per_token = layers * 2 * shape.kv_heads * head_bytes

    projections = body if isinstance(format, Fp8) else 2 * body
    operations = sum(projections * prompt + 2 * layers * queries * prompt**2 for prompt, _ in job.requests)
    steps = max(outputs for _, outputs in job.requests) - 1
    tokens_read = sum((outputs - 1) * (prompt + outputs / 2) for prompt, outputs in job.requests)
    return operations / FLOPS + (steps * weight_bytes + tokens_read * cache_bytes_per_token) / BYTES_PER_SECOND
