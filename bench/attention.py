"""Times attention on other kinds of layer than bench.kernels does, and with several tokens a row.

    python -m bench.attention [LAYER ...]

The method and the limits are those of bench.kernels.
"""

from __future__ import annotations

import argparse
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from bench.kernels import BF16, BYTES_PER_US, FLOPS_PER_US, Bench, copies
from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, QkvLayout
from tmcy.backend.gpu.device import CudaDevice

LAYERS = {  # a shape, its window, and whether it norms its heads
    "llama-3.1-8b": (AttentionShape(BF16, 32, 8, 128, 128), 0, False),
    "phi-3-mini": (AttentionShape(BF16, 32, 32, 96, 96), 0, False),
    "qwen3.5-9b": (AttentionShape(BF16, 16, 4, 256, 64, layout=QkvLayout.GATED_QKV), 0, True),
    "gemma-4-local": (AttentionShape(BF16, 16, 8, 256, 256), 1024, True),
    "gemma-4-global": (AttentionShape(BF16, 16, 2, 512, 512, layout=QkvLayout.QK), 0, True),
}
CASES = [  # sequences, their length, and the new tokens of each
    *((rows, length, tokens) for rows, length in ((1, 512), (32, 512), (4, 16384)) for tokens in (1, 4, 8)),
    (1, 8192, 8192),
]


def measure(bench: Bench, layer: str, rows: int, length: int, tokens: int) -> tuple[float, float]:
    """The microseconds that a call takes, and the hardware's limit."""
    shape, window, normed = LAYERS[layer]
    prefill, seen = tokens == length, min(window or length, length)
    ops = bench.device.attention_ops(shape, bench.arena, max_rows=rows, max_query_tokens=1 if prefill else tokens)
    plan, cache_shape = bench.plan(shape, ops, rows, length, prefill=prefill)
    if not prefill:
        work = bench.device.to_host(plan.decode_work)
        work[:, 0], work[:, 1], work[:, 5] = work[:, 0] * tokens, length - tokens, tokens
        plan = replace(plan, decode_work=bench.integers(work, *work.shape), max_query_tokens=tokens)
    qkv, out = (bench.normal(rows * tokens, width) for width in (shape.qkv_width, shape.heads * shape.head_dim))
    rotary = bench.normal(rows * tokens, shape.rotary_dim, std=0.7, dtype=np.float32)
    norms = HeadNorms(1e-6, bench.normal(shape.head_dim), bench.normal(shape.head_dim)) if normed else None
    params, cache_bytes = AttentionParams(shape.head_dim**-0.5, window, norms), 4 * rows * seen * shape.kv_heads
    cache_bytes *= shape.head_dim
    caches = [bench.normal(*cache_shape).view(np.uint8) for _ in copies(cache_bytes)]
    us = bench.time([partial(ops.attend, qkv, params, rotary, cache, plan, out=out) for cache in caches], 3)
    flops = 4 * rows * seen * (length - seen / 2) * shape.heads * shape.head_dim
    return us, flops / FLOPS_PER_US if prefill else cache_bytes / BYTES_PER_US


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
