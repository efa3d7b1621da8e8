"""The least time in which an H100 could do a job with a dense 16-bit model.

Prefill is bound by arithmetic and decode by memory. Each decode step reads the weights once, and
every running request's keys and values.
"""

from __future__ import annotations

from bench.suite import Job
from tmcy.checkpoint import ModelConfig

FLOPS = 790e12
BYTES_PER_SECOND = 3.2e12


def roofline(config: ModelConfig, job: Job) -> float:
    shape, layers = config.shape, config.layers
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    body = layers * shape.hidden * (2 * queries + 2 * keys + 3 * shape.intermediate)
    weight_bytes = 2 * (body + shape.vocab * shape.hidden)
    cache_bytes_per_token = layers * 2 * keys * 2

    operations = sum(2 * body * prompt + 2 * layers * queries * prompt**2 for prompt, _ in job.requests)
    steps = max(outputs for _, outputs in job.requests) - 1
    tokens_read = sum((outputs - 1) * (prompt + outputs / 2) for prompt, outputs in job.requests)
    return operations / FLOPS + (steps * weight_bytes + tokens_read * cache_bytes_per_token) / BYTES_PER_SECOND
