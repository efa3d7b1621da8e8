"""Times every tiling of the Hopper GEMM inside whole layers, and fits the cost model that chooses among them.

    python -m bench.tilings measure --out plain.json
    python -m bench.tilings measure llama-3.1-8b --weights int4 --tokens 8 32 --out int4.json
    python -m bench.tilings fit int4.json plain.json

A product's best tiling depends on its neighbours, since kernels overlap. So a layer's products are varied
one at a time, each keeping its best. `fit` needs no GPU, and prints constants for `tiling.Costs`.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from tmcy.backend.attention import AttentionParams
from tmcy.backend.gpu import variants
from tmcy.backend.gpu.encoding import Encoding
from tmcy.backend.gpu.tiling import COSTS, HOPPER_TOKEN_TILES, Costs, Product, Tiling, candidates, estimate
from tmcy.backend.interface import Experts, Linear, ModelShape, Norm
from tmcy.backend.quantized import Fp8, Int4, WeightFormat

if TYPE_CHECKING:
    from bench.kernels import Bench

FORMATS: dict[str, tuple[WeightFormat, ...]] = {"plain": (), "int4": (Int4(),), "fp8": (Fp8(),)}
MORE_SHAPES: dict[str, tuple[Any, ...]] = {  # fields of `ModelShape`; the fit should see more than the benchmark
    "qwen2.5-1.5b": (1536, 8960, 12, 2, 128, 151936),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128, 128256),
    "qwen3-4b": (2560, 9728, 32, 8, 128, 151936),
    "qwen3-14b": (5120, 17408, 40, 8, 128, 151936),
    "qwen3-30b-a3b": (2048, 0, 32, 4, 128, 151936, 128, 8, 768),
}
CONTEXT = 256
Trial = tuple[Product, dict[Tiling, float]]


def layer_timer(bench: Bench, shape: ModelShape, ops: Any) -> Callable[[int], Callable[[], float]]:
    """Returns a function from a number of tokens to a stopwatch for one decode layer."""
    from bench.kernels import attention_shape
    from tmcy.backend.gpu.products import layer_matrices

    def linear(size: tuple[int, int]) -> Linear:
        weight = bench.normal(*size, std=0.02)
        for format in shape.formats:
            plain, weight = weight, bench.device.quantized(format, size, shape.dtype, bench.arena)
            bench.device.pack(plain, out=weight)
        return Linear(weight)

    def weights_of_a_layer() -> list[Any]:
        if not shape.experts:
            return list(map(linear, sizes))
        gate_up = linear((shape.experts * 2 * shape.expert_intermediate, shape.hidden))
        down = linear((shape.experts * shape.hidden, shape.expert_intermediate))
        router = Linear(bench.normal(shape.experts, shape.hidden, std=0.02))
        return [*map(linear, sizes), Experts(router, gate_up, down, renormalize=True)]

    attention_ops = bench.device.attention_ops(attention_shape(shape), bench.arena, max_rows=256)
    sizes, attention = layer_matrices(shape), AttentionParams(shape.head_dim**-0.5)
    layers = [weights_of_a_layer() for _ in range(3 if shape.experts or shape.hidden > 2048 else 6)]  # more than L2
    norm, rotary = Norm(bench.normal(shape.hidden), 1e-5), bench.normal(256, shape.head_dim, dtype=np.float32)
    buffers = [bench.normal(256, width) for width in (shape.hidden, sizes[0][0], sizes[1][1], shape.intermediate or 64)]
    start, slots = bench.normal(256, shape.hidden), bench.integers(np.zeros((256, 3)), -1, 3)

    def timer(tokens: int) -> Callable[[], float]:
        plan, cache_shape = bench.plan(attention_shape(shape), attention_ops, tokens, CONTEXT, prefill=False)
        plan = replace(plan, tokens=slots[:tokens])
        x, qkv, context, hidden = (buffer[:tokens] for buffer in buffers)

        def layer(weights: list[Any], cache: Any) -> None:
            if weights is layers[0]:  # a stream that kept growing would send every token to the same experts
                ops.normalize(start[:tokens], norm, out=x)
            ops.project(x, weights[0], norm=norm if weights is not layers[0] else None, out=qkv)
            attention_ops.attend(qkv, attention, rotary, cache, plan, out=context)
            ops.add_projection(context, weights[1], into=x, next_norm=norm)
            if shape.experts:
                ops.add_experts(x, weights[2], plan, norm=norm, next_norm=norm)
                return
            ops.gated_project(x, weights[2], norm=norm, out=hidden)
            ops.add_projection(hidden, weights[3], into=x, next_norm=norm)

        return partial(
            bench.time, [partial(layer, weights, bench.normal(*cache_shape).view(np.uint8)) for weights in layers], 3
        )

    return timer


def trials(bench: Bench, shape: ModelShape, counts: list[int]) -> Iterator[Trial]:
    ops, launcher = bench.device.model_ops(shape, bench.arena, max_tokens=256, max_rows=256), bench.device.launcher
    timer, rule = layer_timer(bench, shape, ops), ops.products.gemm.tiling
    chosen: dict[Product, Tiling] = {}
    with patch.object(ops.products.gemm, "tiling", lambda work: chosen.setdefault(work, rule(work))):
        for tokens in counts:
            chosen.clear()
            by_rule = (stopwatch := timer(tokens))()
            for work in list(chosen):
                times = dict.fromkeys(candidates(work), 0.0)
                launcher.load(variants.gemm(launcher.target, shape.dtype, tiling) for tiling in times)
                for tiling in times:
                    chosen[work] = tiling
                    times[tiling] = stopwatch()
                chosen[work] = min(times, key=times.__getitem__)
                yield work, times
            print(
                f"{tokens:4} tokens: a layer takes {by_rule:.1f} µs by the model, {stopwatch():.1f} at best", flush=True
            )


def measure(options: argparse.Namespace) -> None:
    from bench.kernels import BF16, SHAPES, Bench
    from tmcy.backend.gpu.device import CudaDevice

    shapes = SHAPES | {name: ModelShape(BF16, *sizes) for name, sizes in MORE_SHAPES.items()}
    if unknown := set(options.shapes) - set(shapes):
        raise SystemExit(f"there is no shape {unknown.pop()}; the shapes are {', '.join(shapes)}")
    device, found = CudaDevice(), []
    for name in options.shapes or shapes:
        print(name)
        shape = replace(shapes[name], formats=FORMATS[options.weights])
        with device.activate(), closing(device.arena()) as arena:
            found += [
                (work, list(times.items())) for work, times in trials(Bench(device, arena), shape, options.tokens)
            ]
    options.out.write_text(json.dumps({"multiprocessors": device.launcher.multiprocessors, "trials": found}))


def regrets(records: list[dict[str, Any]], population: np.ndarray) -> np.ndarray:
    """For each column of constants, the share of a layer's time that its choice for one product loses, on average."""
    losses = []
    for record in records:
        for (tokens, height, depth, encoding, experts), timed in record["trials"]:
            work = Product(tokens, height, depth, Encoding(*encoding), experts)
            times = np.array([time for _, time in timed])
            tilings = [Tiling(work.encoding, *fields[1:]) for fields, _ in timed]
            scores = [estimate(work, tiling, record["multiprocessors"], Costs(*population)) for tiling in tilings]
            losses.append(times[np.argmin(scores, axis=0)] / times.min() - 1)
    return np.mean(losses, axis=0)


def fit(options: argparse.Namespace) -> None:
    """The cross-entropy method, on the constants' logarithms and starting from today's."""
    records, rng = [json.loads(path.read_text()) for path in options.files], np.random.default_rng(0)
    mean, spread = np.log(COSTS)[:, None], np.full((len(COSTS), 1), 0.3)
    for _ in range(options.rounds):
        population = mean + spread * rng.standard_normal((len(COSTS), 300))
        elite = population[:, np.argsort(regrets(records, np.exp(population)))[:30]]
        mean, spread = elite.mean(axis=1, keepdims=True), elite.std(axis=1, keepdims=True)
    fitted = Costs(*(float(f"{value:.2g}") for value in np.exp(mean[:, 0])))
    before, after = regrets(records, np.array([COSTS, fitted]).T)
    print(f"{fitted}\nloss for each product: {before:.2%} today, {after:.2%} with these")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring, fitting = commands.add_parser("measure"), commands.add_parser("fit")
    measuring.add_argument("shapes", nargs="*", help="from bench.kernels.SHAPES and MORE_SHAPES (default: all)")
    measuring.add_argument("--weights", choices=FORMATS, default="plain")
    measuring.add_argument("--tokens", type=int, nargs="+", default=HOPPER_TOKEN_TILES)
    measuring.add_argument("--out", type=Path, required=True)
    measuring.set_defaults(run=measure)
    fitting.add_argument("files", type=Path, nargs="+")
    fitting.add_argument("--rounds", type=int, default=20)
    fitting.set_defaults(run=fit)
    options = parser.parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
