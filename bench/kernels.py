"""Times each kernel beside cuBLAS and PyTorch's fastest attention, as a share of the hardware's limit.

    python -m bench.kernels [gemm] [layer] [decode] [prefill] [sampling] [--out FILE]

Everything is timed inside a CUDA graph, on random data. Weights and caches rotate through several times
the L2 cache. The two limits are the H100's: 3.2 TB/s measured, and 989 TFLOP/s on paper.
"""

from __future__ import annotations

import argparse
import json
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import ml_dtypes
import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape
from tmcy.backend.gpu.cublaslt import CublasLt
from tmcy.backend.gpu.device import CudaDevice
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import (
    BLOCK_TOKENS,
    MAX_PREFIX_TOKENS,
    MAX_RULES,
    PREFILL_TILE,
    SETTINGS,
    Array,
    SlotState,
    StepPlan,
)
from tmcy.backend.model_ops import (
    Activation,
    AddResidual,
    Gate,
    Gated,
    GemmShapes,
    Linear,
    MatrixShape,
    MixtureShape,
    Norm,
    Normed,
    Routing,
    Store,
)
from tmcy.backend.quantized import WeightFormat
from tmcy.backend.rounding import ceil_div

BF16 = np.dtype(ml_dtypes.bfloat16)
BYTES_PER_US, FLOPS_PER_US = 3.2e6, 989e6
ROTATION_BYTES = 400e6
TOKENS = (1, 8, 32, 64, 128, 256)


class Shape(NamedTuple):
    """A model whose layers are all alike, in bfloat16. It has a dense FFN or experts."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
    format: WeightFormat | None = None

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of a layer's dense products."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        ffn = [(2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)] if self.intermediate else []
        return [(queries + 2 * keys, self.hidden), (self.hidden, queries), *ffn]

    @property
    def routing(self) -> Routing:
        return Routing(self.experts, self.experts_per_token, renormalize=True)

    @property
    def gemms(self) -> GemmShapes:
        matrices = frozenset(MatrixShape(*matrix, self.format) for matrix in self.matrices)
        mixture = MixtureShape(self.routing, self.expert_intermediate, self.format, self.format)
        return GemmShapes(BF16, self.hidden, self.vocab, matrices, frozenset([mixture] if self.experts else []))


SHAPES = {
    "qwen3-0.6b": Shape(1024, 3072, 16, 8, 128, 151936),
    "llama-3.2-1b": Shape(2048, 8192, 32, 8, 64, 128256),
    "llama-3.1-8b": Shape(4096, 14336, 32, 8, 128, 128256),
    "qwen2.5-7b": Shape(3584, 18944, 28, 4, 128, 152064),
    "smollm2-135m": Shape(576, 1536, 9, 3, 64, 49152),
}
Row = dict[str, Any]


class Bench:
    """Random arrays and a stopwatch, on the current stream."""

    def __init__(self, device: CudaDevice, arena: Arena) -> None:
        self.device, self.arena = device, arena
        self._seed = 0

    def normal(self, *shape: int, std: float = 1.0, dtype: Any = BF16) -> Array:
        array = self.arena.empty(shape, dtype)
        self._seed += 1
        self.device.fill_normal(array, mean=0, std=std, seed=self._seed)
        return array

    def integers(self, values: Any, *shape: int) -> Array:
        host = np.array(values, np.int32).reshape(shape)
        array = self.arena.empty(host.shape, np.int32)
        self.device.copy(host, out=array)
        return array

    def time(self, jobs: Sequence[Callable[[], object]], runs: int = 7) -> float:
        """Microseconds a job, when they run one after another in a graph."""

        def work() -> None:
            for job in jobs:
                job()

        graph, stream = self.device.capture(work), self.device.current_stream().ptr
        return median_us(lambda: self.device.driver.replay(graph.ptr, stream), runs) / len(jobs)

    def plan(
        self, shape: AttentionShape, ops: Any, rows: int, length: int, *, prefill: bool
    ) -> tuple[StepPlan, tuple[int, ...]]:
        """A step of equal sequences, and the shape of the cache that it needs, in 16-bit numbers."""
        blocks, policy = ceil_div(length, BLOCK_TOKENS), ops.split_policy
        splits = max(1, min(policy.items // rows, ceil_div(blocks, policy.min_blocks)))
        decode = [(row, length - 1, row * blocks, split, splits, 1) for row in range(rows) for split in range(splits)]
        decode += [(0,) * 6] * (rows + policy.items - len(decode))
        starts = range(0, length, PREFILL_TILE)[::-1]
        tiles = [(row * length + start, start, row * blocks, PREFILL_TILE) for start in starts for row in range(rows)]
        plan = StepPlan(
            tokens=None,
            decode_work=[] if prefill else self.integers(decode, -1, 6),
            prefill_work=self.integers(tiles, -1, 4) if prefill else [],
            blocks=self.integers(np.random.default_rng(0).permutation(rows * blocks), -1),
            samples=None,
        )
        return plan, (rows * blocks, self.device.kv_block_bytes(shape) // 2)


def attention_shape(shape: Shape) -> AttentionShape:
    return AttentionShape(BF16, shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim)


def median_us(run: Callable[[], object], runs: int) -> float:
    events = [cupy.cuda.Event() for _ in range(runs + 1)]
    run()
    for event in events:
        run()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))


def copies(nbytes: float) -> range:
    return range(int(min(32, max(2, ROTATION_BYTES // nbytes + 1))))


def layer_weights(bench: Bench, shape: Shape) -> tuple[list[list[Linear]], int]:
    """Enough layers for one graph, and the weights in each."""
    matrices = shape.matrices
    count = sum(height * depth for height, depth in matrices)
    return 2 * [[Linear(bench.normal(*matrix, std=0.02)) for matrix in matrices] for _ in copies(2 * count)], count


def products_row(tokens: int, weights: int, us: float, peer_us: float) -> Row:
    limit_us = max(2 * weights / BYTES_PER_US, 2 * weights * tokens / FLOPS_PER_US)
    return {"case": f"{tokens} tokens", "us": us, "peer": "cuBLASLt", "peer_us": peer_us, "limit_us": limit_us}


def gemm(bench: Bench, shape: Shape) -> Iterator[Row]:
    """A layer's four products, bare."""
    ops = bench.device.model_ops(shape.gemms, bench.arena, max_tokens=256)
    cublas, (layers, weights) = CublasLt(bench.device.launcher, bench.arena, 0), layer_weights(bench, shape)
    buffers = [(bench.normal(256, depth), bench.normal(256, height)) for height, depth in shape.matrices]
    for tokens in TOKENS:
        products = [(x[:tokens], w, y[:tokens]) for layer in layers for w, (x, y) in zip(layer, buffers, strict=True)]
        ours = bench.time([partial(ops.project, x, w, Store(y)) for x, w, y in products])
        yield products_row(tokens, weights, 4 * ours, 4 * bench.time([partial(cublas, *job) for job in products]))


def layer(bench: Bench, shape: Shape) -> Iterator[Row]:
    """The same with the norms, the gating and the residuals. cuBLASLt gets our small kernels for those."""
    ops = bench.device.model_ops(shape.gemms, bench.arena, max_tokens=256)
    cublas, (layers, weights) = CublasLt(bench.device.launcher, bench.arena, 0), layer_weights(bench, shape)
    (qkv_width, hidden), (_, context_width), *_ = shape.matrices
    widths = (hidden, hidden, qkv_width, context_width, 2 * shape.intermediate, shape.intermediate)
    buffers, norm = [bench.normal(256, width) for width in widths], Norm(bench.normal(hidden), 1e-5)

    def fused(tokens: int, layers: list[list[Linear]]) -> None:
        stream, _, qkv, context, gate_up, _ = (buffer[:tokens] for buffer in buffers)
        x: Any = Normed(stream, norm)
        for linears in layers:
            ops.project(x, linears[0], Store(qkv))
            x = ops.project(context, linears[1], AddResidual(stream, norm))
            gated = ops.project(x, linears[2], Gate(Activation.SILU, gate_up))
            x = ops.project(gated, linears[3], AddResidual(stream, norm))

    def separate(tokens: int, linears: list[Linear]) -> None:
        x, normed, qkv, context, gate_up, gated = (buffer[:tokens] for buffer in buffers)
        ops.normalize(x, norm, out=normed)
        cublas(normed, linears[0], qkv)
        cublas(context, linears[1], x, add=True)
        ops.normalize(x, norm, out=normed)
        cublas(normed, linears[2], gate_up)
        ops.dispatch.rowwise.gate(Gated(gate_up, Activation.SILU), gated)
        cublas(gated, linears[3], x, add=True)

    for tokens in TOKENS:
        ours = bench.time([partial(fused, tokens, layers)]) / len(layers)
        peers = bench.time([partial(separate, tokens, linears) for linears in layers])
        yield products_row(tokens, weights, ours, peers)


def attention(bench: Bench, shape: Shape, rows: int, length: int, *, prefill: bool) -> Row:
    """Ours includes RoPE and the cache write; PyTorch's reads contiguous keys and values and does neither."""
    ops: Any = bench.device.attention_ops(attention_shape(shape), bench.arena, max_rows=rows)
    plan, cache_shape = bench.plan(attention_shape(shape), ops, rows, length, prefill=prefill)
    tokens, cache_bytes = rows * length if prefill else rows, 4 * rows * length * shape.kv_heads * shape.head_dim
    qkv = bench.normal(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    out, rotary = (
        bench.normal(tokens, shape.heads * shape.head_dim),
        bench.arena.empty((tokens, shape.head_dim), np.float32),
    )
    bench.device.copy(np.tile(np.array([0.6, 0.8]), (tokens, shape.head_dim // 2)), out=rotary)
    settings, caches = (
        AttentionParams(shape.head_dim**-0.5),
        [bench.normal(*cache_shape).view(np.uint8) for _ in copies(cache_bytes)],
    )
    flops = 2 * rows * length**2 * shape.heads * shape.head_dim
    return {
        "case": f"{rows} × {length} tokens",
        "us": bench.time([partial(ops.attend, qkv, settings, rotary, cache, plan, out=out) for cache in caches], 3),
        **torch_attention(shape, rows, length if prefill else 1, length, len(caches)),
        "limit_us": flops / FLOPS_PER_US if prefill else cache_bytes / BYTES_PER_US,
    }


def torch_attention(shape: Shape, rows: int, queries: int, length: int, count: int) -> Row:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    q = random(rows, shape.heads, queries, shape.head_dim)
    caches = [random(2, rows, shape.kv_heads, length, shape.head_dim) for _ in range(count)]

    def run() -> None:
        for k, v in caches:
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    times = {}
    for name, backend in (("FlashAttention-2", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)):
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                run()
            except RuntimeError:  # this backend has no kernel for the shape
                continue
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run()
        times[name] = median_us(graph.replay, 3) / count
    return {"peer": min(times, key=times.__getitem__), "peer_us": min(times.values())}


def decode(bench: Bench, shape: Shape) -> Iterator[Row]:
    for rows, length in ((1, 512), (32, 512), (256, 1024), (4, 16384)):
        yield attention(bench, shape, rows, length, prefill=False)


def prefill(bench: Bench, shape: Shape) -> Iterator[Row]:
    for rows, length in ((16, 512), (1, 8192)):
        yield attention(bench, shape, rows, length, prefill=True)


def sampling(bench: Bench, shape: Shape) -> Iterator[Row]:
    ops = bench.device.sampling_ops(shape.vocab, bench.arena, max_rows=256)
    logits = [bench.normal(256, shape.vocab, std=3, dtype=np.float32) for _ in range(3)]
    draws, cutoffs = bench.arena.empty((256, 2), np.int32), bench.arena.empty((256,), np.float32)
    samples = bench.integers([(0, slot, 0, 0) for slot in range(256)], -1, 4)
    tables = [bench.arena.zeros((256, width), np.int32) for width in (1, MAX_RULES * 5, MAX_PREFIX_TOKENS)]
    filters = {"greedy": (0, 0, 1), "top-k 40, top-p 0.9": (0.7, 40, 0.9), "top-p 0.9": (0.7, 0, 0.9), "all": (1, 0, 1)}
    for name, values in filters.items():
        settings = np.zeros(256, SETTINGS)
        settings["temperature"], settings["top_k"], settings["top_p"] = values
        settings["seed"] = range(256)
        state = SlotState(
            tables[0], bench.integers(settings.view(np.int32), -1, 16), tables[1], tables[2], lengths=None
        )
        for rows in (1, 256):
            runs = [slice(first, first + rows) for first in range(0, 256, rows)]  # the time depends on the draw
            jobs: list[Callable[[], None]] = [
                partial(ops.sample, batch[run], samples[run], state, sampled=draws, cutoffs=cutoffs, all_cutoffs=False)
                for batch, run in zip(8 * logits, cycle(runs), strict=False)
            ]
            yield {
                "case": f"{rows} rows, {name}",
                "us": bench.time(jobs),
                "limit_us": 4 * rows * shape.vocab / BYTES_PER_US,
            }


KERNELS = {
    "gemm": (gemm, list(SHAPES)),
    "layer": (layer, list(SHAPES)),
    "decode": (decode, list(SHAPES)[:4]),
    "prefill": (prefill, list(SHAPES)[1:3]),
    "sampling": (sampling, ["qwen3-0.6b"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS))
    parser.add_argument("--out", type=Path, help="write the rows here as JSON")
    options = parser.parse_args()
    device, rows = CudaDevice(), []
    for kernel in options.kernels:
        measure, shapes = KERNELS[kernel]
        for shape in shapes:
            with device.activate(), closing(device.arena()) as arena:
                for row in measure(Bench(device, arena), SHAPES[shape]):
                    rows.append({"kernel": kernel, "shape": shape, **row})
                    peer = f"{row['peer_us']:8.1f} µs {row['peer']}" if "peer" in row else ""
                    share = row["limit_us"] / row["us"]
                    print(f"{kernel:9}{shape:14}{row['case']:30}{row['us']:8.1f} µs {share:4.0%} {peer}", flush=True)
    if options.out:
        options.out.write_text(json.dumps({"card": device.name, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
