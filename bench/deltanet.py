"""Times a Gated DeltaNet layer between its projections.

    python -m bench.deltanet

The method is that of bench.kernels. The limit is the time to read the inputs and the states, and to write the outputs
and the states, once each. A few tokens are a token and its drafts, which are verified and then all committed.
"""

from __future__ import annotations

from contextlib import closing
from functools import partial

import numpy as np

from bench.kernels import BF16, BYTES_PER_US, Bench, copies
from tmcy.backend.deltanet import DeltaNetMemory, DeltaNetParams, DeltaNetShape
from tmcy.backend.gpu.device import CudaDevice
from tmcy.backend.layouts import BLOCK_TOKENS, MAX_DRAFTS, StepPlan
from tmcy.backend.rounding import ceil_div

LAYERS = {"qwen3.5-9b": DeltaNetShape(BF16, 16, 2, 128, 128, 4), "qwen3.5-27b": DeltaNetShape(BF16, 16, 3, 128, 128, 4)}
CASES = [(1, 1), (32, 1), (256, 1), (1, 4), (32, 4), (1, 512), (16, 512), (1, 8192)]  # sequences, the tokens of each


def plan_for(bench: Bench, rows: int, tokens: int) -> StepPlan:
    """Each sequence starts at position 64, and reads and writes the block of its own number."""
    chunks = ceil_div(tokens, BLOCK_TOKENS)
    blocks = [block for row in range(rows) for block in (row, *[-1] * (chunks - 1), row)]
    decodes = tokens <= 1 + MAX_DRAFTS
    work = [
        (row * tokens, BLOCK_TOKENS, row * (chunks + 1), tokens, row * chunks, row * tokens if decodes else -1)
        for row in range(rows)
    ]
    places = [(row, BLOCK_TOKENS + index, 0) for row in range(rows) for index in range(tokens)]
    items = bench.integers(work, rows, 6)
    lists = (items, items[:0]) if decodes else (items[:0], items)
    return StepPlan(
        bench.integers(places, -1, 3), *lists, bench.integers(blocks, -1), None, tokens if decodes else 1, items
    )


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
    plan, state_bytes = plan_for(bench, rows, tokens), rows * ops.state_bytes
    pools = [bench.normal(rows, ops.state_bytes // 2).view(np.uint8) for _ in copies(state_bytes + projected.nbytes)]
    journal = bench.arena.empty((count, ops.journal_bytes), np.uint8)
    lengths = bench.integers([BLOCK_TOKENS + tokens + 1] * rows, -1)

    def run(memory: DeltaNetMemory) -> None:
        ops.mix(projected, projected[:, shape.projected_width :], params, memory, plan, out=out)
        if plan.max_query_tokens > 1:
            ops.commit(params, memory, plan, lengths)

    us = bench.time([partial(run, DeltaNetMemory(states, journal)) for states in pools], 3)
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
