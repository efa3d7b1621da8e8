"""Times attention on other kinds of layer than bench.kernels does, and with several tokens a row.

    python -m bench.attention [LAYER ...]

The method and the limits are those of bench.kernels.
"""

from __future__ import annotations

import argparse
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bench.kernels import BF16, BYTES_PER_US, FLOPS_PER_US, Bench, copies
from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, QkvLayout
from tmcy.backend.gpu.device import CudaDevice
from tmcy.backend.latent_attention import LatentParams, LatentShape
from tmcy.backend.layouts import StepPlan

LAYERS: dict[str, tuple[AttentionShape | LatentShape, int, bool]] = {  # with the window, and head norms or none
    "llama-3.1-8b": (AttentionShape(BF16, 32, 8, 128, 128), 0, False),
    "phi-3-mini": (AttentionShape(BF16, 32, 32, 96, 96), 0, False),
    "qwen3.5-9b": (AttentionShape(BF16, 16, 4, 256, 64, layout=QkvLayout.GATED_QKV), 0, True),
    "gemma-4-local": (AttentionShape(BF16, 16, 8, 256, 256), 1024, True),
    "gemma-4-global": (AttentionShape(BF16, 16, 2, 512, 512, layout=QkvLayout.QK), 0, True),
    "glm-4.7-flash": (LatentShape(BF16, 20, 512, 64, 192, 256), 0, False),
}
CASES = [  # sequences, their length, and the new tokens of each
    *((rows, length, tokens) for rows, length in ((1, 512), (32, 512), (4, 16384)) for tokens in (1, 4, 8)),
    (1, 8192, 8192),
]


def plan_for(bench: Bench, shape: Any, rows: int, length: int, tokens: int) -> tuple[Any, StepPlan, tuple[int, ...]]:
    """The shape's ops, a step of equal sequences, and the shape of its cache in 16-bit numbers."""
    prefill = tokens == length
    ops = bench.device.attention_ops(shape, bench.arena, max_rows=rows, max_query_tokens=1 if prefill else tokens)
    plan, cache_shape = bench.plan(shape, ops, rows, length, prefill=prefill)
    if not prefill:
        work = bench.device.to_host(plan.decode_work)
        work[:, 0], work[:, 1], work[:, 5] = work[:, 0] * tokens, length - tokens, tokens
        plan = replace(plan, decode_work=bench.integers(work, *work.shape), max_query_tokens=tokens)
    return ops, plan, cache_shape


def measure(bench: Bench, layer: str, rows: int, length: int, tokens: int) -> tuple[float, float]:
    """The microseconds that a call takes, and the hardware's limit."""
    shape, window, normed = LAYERS[layer]
    ops, plan, cache_shape = plan_for(bench, shape, rows, length, tokens)
    seen, count = min(window or length, length), rows * tokens
    rotary = bench.normal(count, shape.rotary_dim, std=0.7, dtype=np.float32)
    if isinstance(shape, LatentShape):
        query_dim = shape.key_dim + shape.rotary_dim
        queries, scratch, out = (
            bench.normal(count, shape.heads * width) for width in (query_dim, shape.cell_dim, shape.value_dim)
        )
        up = bench.normal(shape.heads * (shape.key_dim + shape.value_dim), shape.latent_dim, std=0.04)
        latent_params = LatentParams(query_dim**-0.5, bench.normal(shape.latent_dim), 1e-6, up)
        latents = bench.normal(count, shape.cell_dim)
        attend = partial(ops.attend, queries, latents, latent_params, rotary, scratch=scratch, out=out)
        token_bytes, product_dim = 2 * shape.cell_dim, query_dim + shape.value_dim
    else:
        qkv, out = bench.normal(count, shape.qkv_width), bench.normal(count, shape.heads * shape.head_dim)
        norms = HeadNorms(1e-6, bench.normal(shape.head_dim), bench.normal(shape.head_dim)) if normed else None
        attend = partial(ops.attend, qkv, AttentionParams(shape.head_dim**-0.5, window, norms), rotary, out=out)
        token_bytes, product_dim = 4 * shape.kv_heads * shape.head_dim, 2 * shape.head_dim
    cache_bytes = rows * seen * token_bytes
    us = bench.time([partial(attend, bench.normal(*cache_shape).view(np.uint8), plan) for _ in copies(cache_bytes)], 3)
    flops = 2 * rows * seen * (length - seen / 2) * shape.heads * product_dim
    return us, flops / FLOPS_PER_US if tokens == length else cache_bytes / BYTES_PER_US


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    layers, device = parser.parse_args().layers, CudaDevice()
    for layer in layers:
        for rows, length, tokens in CASES:
            with device.activate(), closing(device.arena()) as arena:
                us, limit_us = measure(Bench(device, arena), layer, rows, length, tokens)
            case = f"{rows} × {length} tokens, {tokens} new"
            print(f"{layer:16}{case:30}{us:9.1f} µs {limit_us / us:4.0%}", flush=True)


if __name__ == "__main__":
    main()
