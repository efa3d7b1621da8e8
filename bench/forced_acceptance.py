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
struct Args { const int* samples; int* sampled; int* history; const int* script; int stride, rows, accepted; };
extern "C" __global__ void force(const Args args) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= args.rows || args.samples[4 * row + 1] < 0) return;
    const int slot = args.samples[4 * row + 1], length = args.samples[4 * row + 2], token = args.sampled[2 * row];
    const bool right = row < args.accepted || args.samples[4 * (row - args.accepted) + 1] != slot;
    if (args.script) args.sampled[2 * row] = args.script[length];
    else args.history[(long long)slot * args.stride + length] = right ? token : token ^ 1;
}
"""


def force_acceptance(engine: TurboMind, accepted: int) -> None:
    """Before each commit, make a sequence's first `accepted` drafts equal their samples, and the others differ."""
    _force(engine, accepted, None)


def force_tokens(engine: TurboMind) -> Callable[[list[int]], None]:
    """Before each commit, replace each sample by a script's id at its position. The result sets the script."""
    with engine.device.activate():
        script = engine.device.empty((engine.session_len,), np.int32)

    def set_script(ids: list[int]) -> None:
        with engine.device.activate():
            engine.device.copy(np.array(ids, np.int32), out=script[: len(ids)])
            engine.device.to_host(script)  # waits for the copy

    _force(engine, 0, script)
    return set_script


def _force(engine: TurboMind, accepted: int, script: Array) -> None:
    assert engine._node is not None
    ops = engine._node.engines[0]._executor.model.generation.sampling._ops
    rewrite, commit = (
        (_on_gpu if engine.device.kind == "cuda" else _on_cpu)(engine.device, accepted, script),
        ops.commit,
    )

    def forced(samples: Array, state: SlotState, *, sampled: Array) -> None:
        rewrite(samples, state.history, sampled)
        commit(samples, state, sampled=sampled)

    ops.commit = forced  # type: ignore[method-assign]


def _on_gpu(device: Any, accepted: int, script: Array) -> Any:
    import cupy

    with device.activate():
        kernel = cupy.RawKernel(_KERNEL, "force").kernel

    def rewrite(samples: Array, history: Array, sampled: Array) -> None:
        pointers = [0 if array is None else array.data.ptr for array in (samples, sampled, history, script)]
        sizes = np.array([history.shape[1], len(samples), accepted, 0], np.int32)
        argument = np.array(pointers, np.uint64).tobytes() + sizes.tobytes()
        device.launcher.enqueue(KernelLaunch(kernel.ptr, argument, (-(-len(samples) // 128),), 128, 0, 1, False))

    return rewrite


def _on_cpu(device: Any, accepted: int, script: Array) -> Any:
    def rewrite(samples: Array, history: Array, sampled: Array) -> None:
        for row, (_, slot, length, _) in enumerate(samples):
            if slot != PADDING and script is not None:
                sampled[row, 0] = script[length]
            elif slot != PADDING:
                right = row < accepted or samples[row - accepted, 1] != slot
                history[slot, length] = sampled[row, 0] ^ (not right)

    return lambda *arrays: device.driver.launch(partial(rewrite, *arrays))
