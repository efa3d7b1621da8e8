"""Makes an engine keep the drafts that a benchmark wants kept, to time speculation with random weights.

The text is then not the model's, so this exists only here. It measures the engine's cost, not a drafter's quality.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tmcy import TurboMind
from tmcy.backend.layouts import PADDING, Array, SlotState
from tmcy.runtime.launch import KernelLaunch

_KERNEL = """
struct Args { const int* samples; const int* sampled; int* history; int stride, rows, accepted; };
extern "C" __global__ void force(const Args args) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= args.rows || args.samples[4 * row + 1] < 0) return;
    const int slot = args.samples[4 * row + 1], length = args.samples[4 * row + 2], token = args.sampled[2 * row];
    const bool right = row < args.accepted || args.samples[4 * (row - args.accepted) + 1] != slot;
    args.history[(long long)slot * args.stride + length] = right ? token : token ^ 1;
}
"""

Rewrite = Callable[[Array, Array, Array], None]
"""Takes a step's samples, the history and what was sampled, and queues the change to the drafts in the history."""


def force_acceptance(engine: TurboMind, accepted: int) -> None:
    """Before each commit, make a sequence's first `accepted` drafts equal their samples, and the others differ."""
    assert engine._node is not None
    ops = engine._node.engines[0]._executor.model.generation.sampling._ops
    rewrite = (_on_gpu if engine.device.kind == "cuda" else _on_cpu)(engine.device, accepted)
    commit = ops.commit

    def forced(samples: Array, state: SlotState, *, sampled: Array) -> None:
        rewrite(samples, state.history, sampled)
        commit(samples, state, sampled=sampled)

    ops.commit = forced  # type: ignore[method-assign]


def _on_gpu(device: Any, accepted: int) -> Rewrite:
    import cupy

    with device.activate():
        kernel = cupy.RawKernel(_KERNEL, "force").kernel

    def rewrite(samples: Array, history: Array, sampled: Array) -> None:
        pointers = np.array([array.data.ptr for array in (samples, sampled, history)], np.uint64)
        sizes = np.array([history.shape[1], len(samples), accepted, 0], np.int32)
        argument = pointers.tobytes() + sizes.tobytes()
        device.launcher.enqueue(KernelLaunch(kernel.ptr, argument, (-(-len(samples) // 128),), 128, 0, 1, False))

    return rewrite


def _on_cpu(device: Any, accepted: int) -> Rewrite:
    def rewrite(samples: Array, history: Array, sampled: Array) -> None:
        for row, (_, slot, length, _) in enumerate(samples):
            if slot != PADDING:
                right = row < accepted or samples[row - accepted, 1] != slot
                history[slot, length] = sampled[row, 0] ^ (not right)

    return lambda *arrays: device.driver.launch(partial(rewrite, *arrays))
