"""Times every tiling of our GEMM inside whole layers, and fits the cost model that chooses among them.

    python -m bench.tilings measure --out plain.json
    python -m bench.tilings measure llama-3.1-8b --weights int4 --tokens 8 32 --out int4.json
    python -m bench.tilings fit int4.json plain.json
    TMCY_PORTABLE=1 python -m bench.tilings measure --tokens 8 16 32 64 --out portable.json

A product's best tiling depends on its neighbours, since kernels overlap. So a layer's products are varied
one at a time, each keeping its best. `fit` needs no GPU, and prints the `Costs` of tiling.py,
or of portable_tiling.py if that is what was measured.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import numpy as np

from tmcy.backend.attention import AttentionParams
from tmcy.backend.gpu import portable_tiling, variants
from tmcy.backend.gpu import tiling as hopper_tiling
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, GemmProblem, Tiling
from tmcy.backend.model_ops import Activation, AddResidual, ExpertWeights, Gate, Linear, Norm, Store
from tmcy.backend.quantized import Fp8, Int4, WeightFormat

if TYPE_CHECKING:
    from bench.kernels import Bench, Shape

FORMATS: dict[str, WeightFormat | None] = {"plain": None, "int4": Int4(), "fp8": Fp8()}
MORE_SHAPES: dict[str, tuple[Any, ...]] = {  # fields of `Shape`; the fit should see more than the benchmark
    "qwen2.5-1.5b": (1536, 8960, 12, 2, 128, 151936),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128, 128256),
    "qwen3-4b": (2560, 9728, 32, 8, 128, 151936),
    "qwen3-14b": (5120, 17408, 40, 8, 128, 151936),
    "qwen3-30b-a3b": (2048, 0, 32, 4, 128, 151936, 128, 8, 768),
}
CONTEXT = 256
Trial = tuple[GemmProblem, dict[Tiling, float]]


def layer_timer(bench: Bench, shape: Shape, ops: Any) -> Callable[[int], Callable[[], float]]:
    """Returns a function from a number of tokens to a stopwatch for one decode layer."""
    from bench.kernels import BF16, attention_shape

    def linear(size: tuple[int, int]) -> Linear:
        weight = bench.normal(*size, std=0.02)
        if shape.format:
            plain, weight = weight, bench.device.quantized(shape.format, size, BF16, bench.arena)
            bench.device.pack(plain, out=weight)
        return Linear(weight)

    def weights_of_a_layer() -> list[Any]:
        if not shape.experts:
            return list(map(linear, sizes))
        gate_up = linear((shape.experts * 2 * shape.expert_intermediate, shape.hidden))
        down = linear((shape.experts * shape.hidden, shape.expert_intermediate))
        router = Linear(bench.normal(shape.experts, shape.hidden, std=0.02))
        return [*map(linear, sizes), router, ExpertWeights(shape.routing, gate_up, down)]

    attention_ops: Any = bench.device.attention_ops(attention_shape(shape), bench.arena, max_rows=256)
    sizes, attention = shape.matrices, AttentionParams(shape.head_dim**-0.5)
    layers = [weights_of_a_layer() for _ in range(3 if shape.experts or shape.hidden > 2048 else 6)]  # more than L2
    norm, rotary = Norm(bench.normal(shape.hidden), 1e-5), bench.normal(256, shape.head_dim, dtype=np.float32)
    buffers = [
        bench.normal(256, width) for width in (shape.hidden, sizes[0][0], sizes[1][1], 2 * shape.intermediate or 64)
    ]
    start, slots = bench.normal(256, shape.hidden), bench.integers(np.zeros((256, 3)), -1, 3)
    logits = bench.arena.empty((256, shape.experts + 8), np.float32)

    def timer(tokens: int) -> Callable[[], float]:
        plan, cache_shape = bench.plan(attention_shape(shape), attention_ops, tokens, CONTEXT, prefill=False)
        plan = replace(plan, tokens=slots[:tokens])
        stream, qkv, context, gate_up = (buffer[:tokens] for buffer in buffers)
        caches, add = [bench.normal(*cache_shape).view(np.uint8) for _ in layers], AddResidual(stream, norm)

        def run() -> None:
            ops.normalize(start[:tokens], norm, out=stream)  # a stream that kept growing would always route alike
            x = stream
            for weights, cache in zip(layers, caches, strict=True):
                ops.project(x, weights[0], Store(qkv))
                attention_ops.attend(qkv, attention, rotary, cache, plan, out=context)
                x = ops.project(context, weights[1], add)
                if shape.experts:
                    routed = ops.project(x, weights[2], Store(logits[:tokens]))
                    x = ops.mix_experts(x, routed, weights[3], None, plan, add)
                else:
                    x = ops.project(ops.project(x, weights[2], Gate(Activation.SILU, gate_up)), weights[3], add)

        return lambda: bench.time([run], 3) / len(layers)

    return timer


class Model(NamedTuple):
    """A kernel's cost model, for the card that was measured."""

    hopper: bool
    card: portable_tiling.Card
    experts: bool = False  # Hopper's has a second set of constants, for some products of experts

    @property
    def costs(self) -> hopper_tiling.Costs | portable_tiling.Costs:
        if not self.hopper:
            return portable_tiling.COSTS
        return hopper_tiling.EXPERT_COSTS if self.experts else hopper_tiling.COSTS

    def covers(self, problem: GemmProblem) -> bool:
        return not self.hopper or hopper_tiling.has_expert_costs(problem) == self.experts

    def candidates(self, problem: GemmProblem) -> Iterator[Tiling]:
        return hopper_tiling.candidates(problem) if self.hopper else portable_tiling.candidates(problem, self.card)

    def estimate(self, problem: GemmProblem, tiling: Tiling, costs: Any) -> float:
        if self.hopper:
            return hopper_tiling.estimate(problem, tiling, self.card.multiprocessors, hopper_tiling.Costs(*costs))
        return portable_tiling.estimate(problem, tiling, self.card, portable_tiling.Costs(*costs))


def trials(bench: Bench, model: Model, shape: Shape, counts: list[int]) -> Iterator[Trial]:
    ops, launcher = bench.device.model_ops(shape.gemms, bench.arena, max_tokens=256), bench.device.launcher
    timer, rule = layer_timer(bench, shape, ops), ops.dispatch.gemm.tiling
    chosen: dict[GemmProblem, Tiling] = {}
    with patch.object(ops.dispatch.gemm, "tiling", lambda problem: chosen.setdefault(problem, rule(problem))):
        for tokens in counts:
            chosen.clear()
            by_rule = (stopwatch := timer(tokens))()
            for problem in list(chosen):
                times = dict.fromkeys(model.candidates(problem), 0.0)
                launcher.load(variants.gemm(launcher.target, shape.gemms.dtype, tiling) for tiling in times)
                for tiling in times:
                    chosen[problem] = tiling
                    times[tiling] = stopwatch()
                chosen[problem] = min(times, key=times.__getitem__)
                yield problem, times
            print(
                f"{tokens:4} tokens: a layer takes {by_rule:.1f} µs by the model, {stopwatch():.1f} at best", flush=True
            )


def measure(options: argparse.Namespace) -> None:
    from bench.kernels import SHAPES, Bench, Shape
    from tmcy.backend.gpu.device import CudaDevice

    shapes = SHAPES | {name: Shape(*sizes) for name, sizes in MORE_SHAPES.items()}
    if unknown := set(options.shapes) - set(shapes):
        raise SystemExit(f"there is no shape {unknown.pop()}; the shapes are {', '.join(shapes)}")
    device, found = CudaDevice(), []
    launcher = device.launcher
    card = portable_tiling.Card(launcher.multiprocessors, launcher.shared_bytes_per_multiprocessor)
    model = Model(launcher.target.hopper, card)
    for name in options.shapes or shapes:
        print(name)
        shape = shapes[name]._replace(format=FORMATS[options.weights])
        with device.activate(), closing(device.arena()) as arena:
            timed = trials(Bench(device, arena), model, shape, options.tokens)
            found += [(problem, list(times.items())) for problem, times in timed]
    options.out.write_text(json.dumps({"hopper": model.hopper, "card": card, "trials": found}))


def regrets(model: Model, records: list[dict[str, Any]], population: np.ndarray) -> np.ndarray:
    """For each column of constants, the share of a layer's time that its choice for one product loses, on average."""
    losses = []
    for record in records:
        for (tokens, height, depth, format, experts), timed in record["trials"]:
            problem = GemmProblem(tokens, height, depth, KernelFormat(*format), experts)
            if not model.covers(problem):
                continue
            times = np.array([time for _, time in timed])
            tilings = [Tiling(problem.format, *fields[1:]) for fields, _ in timed]
            scores = [model.estimate(problem, tiling, population) for tiling in tilings]
            losses.append(times[np.argmin(scores, axis=0)] / times.min() - 1)
    return np.mean(losses, axis=0)


def fit(options: argparse.Namespace) -> None:
    """The cross-entropy method, on the constants' logarithms and starting from today's."""
    records, rng = [json.loads(path.read_text()) for path in options.files], np.random.default_rng(0)
    model = Model(records[0]["hopper"], portable_tiling.Card(*records[0]["card"]), options.experts)
    mean, spread = np.log(model.costs)[:, None], np.full((len(model.costs), 1), 0.3)
    for _ in range(options.rounds):
        population = mean + spread * rng.standard_normal((len(mean), 300))
        elite = population[:, np.argsort(regrets(model, records, np.exp(population)))[:30]]
        mean, spread = elite.mean(axis=1, keepdims=True), elite.std(axis=1, keepdims=True)
    fitted = type(model.costs)(*(float(f"{value:.2g}") for value in np.exp(mean[:, 0])))
    before, after = regrets(model, records, np.array([model.costs, fitted]).T)
    print(f"{fitted}\nloss for each product: {before:.2%} today, {after:.2%} with these")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring, fitting = commands.add_parser("measure"), commands.add_parser("fit")
    measuring.add_argument("shapes", nargs="*", help="from bench.kernels.SHAPES and MORE_SHAPES (default: all)")
    measuring.add_argument("--weights", choices=FORMATS, default="plain")
    measuring.add_argument("--tokens", type=int, nargs="+", default=HOPPER_BLOCK_MS)
    measuring.add_argument("--out", type=Path, required=True)
    measuring.set_defaults(run=measure)
    fitting.add_argument("files", type=Path, nargs="+")
    fitting.add_argument("--experts", action="store_true", help="fit EXPERT_COSTS")
    fitting.add_argument("--rounds", type=int, default=20)
    fitting.set_defaults(run=fit)
    options = parser.parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
