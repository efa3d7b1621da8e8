"""Times a Gated DeltaNet layer between its projections.

    python -m bench.deltanet

The method is that of bench.kernels. The limit is the time to read the inputs and the states, and to write the outputs
and the states, once each.
"""

from __future__ import annotations

from contextlib import closing
from functools import partial

import numpy as np

from bench.kernels import BF16, BYTES_PER_US, Bench, copies
from tmcy.backend.deltanet import DeltaNetParams, DeltaNetShape
from tmcy.backend.gpu.device import CudaDevice
from tmcy.backend.layouts import BLOCK_TOKENS, StepPlan
from tmcy.backend.rounding import ceil_div

LAYERS = {"qwen3.5-9b": DeltaNetShape(BF16, 16, 2, 128, 128, 4), "qwen3.5-27b": DeltaNetShape(BF16, 16, 3, 128, 128, 4)}
CASES = [(1, 1), (32, 1), (256, 1), (1, 512), (16, 512), (1, 8192)]  # sequences, and the tokens of each


def plan_for(bench: Bench, rows: int, tokens: int) -> StepPlan:
    """Each sequence starts at position 64, and reads and writes the block of its own number."""
    chunks = ceil_div(tokens, BLOCK_TOKENS)
    blocks = [block for row in range(rows) for block in (row, *[-1] * (chunks - 1), row)]
    sample = 0 if tokens == 1 else -1
    work = [(row * tokens, BLOCK_TOKENS, row * (chunks + 1), tokens, row * chunks, sample) for row in range(rows)]
    items, (decoding, prefilling) = bench.integers(work, rows, 6), (rows, 0) if tokens == 1 else (0, rows)
    return StepPlan(None, items[:decoding], items[:prefilling], bench.integers(blocks, -1), None, recurrent_work=items)


def measure(bench: Bench, shape: DeltaNetShape, rows: int, tokens: int) -> tuple[float, float]:
    """The microseconds that a call takes, and the hardware's limit."""
    count, heads = rows * tokens, shape.value_heads
    ops = bench.device.deltanet_ops(shape, bench.arena, max_tokens=count)
    projected, out = (
        bench.normal(count, shape.projected_width + 2 * heads),
        bench.normal(count, heads * shape.value_dim),
    )
    a_log, dt_bias, gamma = (bench.normal(size, dtype=np.float32) for size in (heads, heads, shape.value_dim))
    params = DeltaNetParams(bench.normal(shape.channels, 1, shape.taps, std=0.5), a_log, dt_bias, gamma, 1e-6)
    mix = partial(ops.mix, projected, projected[:, shape.projected_width :], params, out=out)
    plan, state_bytes = plan_for(bench, rows, tokens), rows * ops.state_bytes
    pools = [bench.normal(rows, ops.state_bytes // 2).view(np.uint8) for _ in copies(state_bytes + projected.nbytes)]
    us = bench.time([partial(mix, states, plan) for states in pools], 3)
    return us, (2 * state_bytes + projected.nbytes + out.nbytes) / BYTES_PER_US


def main() -> None:
    device = CudaDevice()
    for layer, shape in LAYERS.items():
        for rows, tokens in CASES:
            with device.activate(), closing(device.arena()) as arena:
                us, limit_us = measure(Bench(device, arena), shape, rows, tokens)
            print(f"{layer:14}{f'{rows} × {tokens} tokens':20}{us:9.1f} µs {limit_us / us:4.0%}", flush=True)


if __name__ == "__main__":
    main()
