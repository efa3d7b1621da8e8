"""What the host costs.

python -m bench.host [--only MEASURE ...] [--model MODEL]

step    host time per steady decode step at batch 256
idle    the share of steady decode in which the GPU runs no kernel (needs PyTorch's profiler)
stream  `mixed` streamed as text, against `mixed` as token ids
spin    `single` while a Python thread spins, against `single` alone
start   process start to first token: of ids, without and with cached kernels, and of text
        (writes a checkpoint to $TMPDIR; text is slower where PyTorch is installed)

`start` runs llama-3.1-8b and the others llama-3.2-1b, unless --model says otherwise.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.checkpoints import write_weights
from bench.results import save
from bench.suite import HERE, SHAPES, Model, argument_parser, prepared
from bench.timing import Timing, fresh_prompts, time_job, token_runner
from bench.tokenizer import write_tokenizer
from tmcy import Pipeline, pipeline
from tmcy.backend.select import open_device
from tmcy.benchmark.workloads import Workload, read_workloads

_FIRST_TOKEN = """
import json, sys
from tmcy import GenerationConfig, TurboMind
with TurboMind.from_pretrained(sys.argv[1], sys.argv[2]) as engine:
    output = engine.create_request().forward(list(range(16)), GenerationConfig(max_new_tokens=1))
    output.wait()
    print(json.dumps(output.error), flush=True)
"""
_FIRST_TEXT = """
import json, sys
from tmcy import GenerationConfig, pipeline
with pipeline(sys.argv[1], sys.argv[2]) as pipe:
    print(json.dumps(pipe("Why is the sky blue?", GenerationConfig(max_new_tokens=1)).error_message), flush=True)
"""


def step(pipe: Pipeline, arguments: argparse.Namespace) -> dict[str, Any]:
    job = _steady_job(arguments)
    before = pipe.engine.get_schedule_metrics(0)
    _run_once(pipe, job)
    after = pipe.engine.get_schedule_metrics(0)
    assert before is not None and after is not None
    steps = after.steady_steps - before.steady_steps
    microseconds = 1e6 * (after.steady_host_seconds - before.steady_host_seconds) / steps
    print(f"step: {microseconds:.1f} µs of host time at batch {len(job.requests)}, over {steps} steps")
    return {"batch": len(job.requests), "steps": steps, "microseconds": round(microseconds, 1)}


def idle(pipe: Pipeline, arguments: argparse.Namespace) -> dict[str, Any]:
    """The profiler itself delays kernels, so this is an upper bound."""
    from torch.profiler import ProfilerActivity, profile

    job = _steady_job(arguments)
    _run_once(pipe, job)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _run_once(pipe, job)
    with TemporaryDirectory() as directory:
        trace = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    kernels = [(event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") == "kernel"]
    if not kernels:
        raise RuntimeError("the profiler saw no kernels")
    share = uncovered_share(sorted(kernels)[len(kernels) // 4 : 3 * len(kernels) // 4])
    print(f"idle: {share:.2%} of steady decode at batch {len(job.requests)}")
    return {"batch": len(job.requests), "share": round(share, 4)}


def stream(pipe: Pipeline, arguments: argparse.Namespace) -> dict[str, Any]:
    def as_text(job: Workload, prompts: list[list[int]]) -> int:
        pieces = pipe.stream_infer(prompts, gen_config=list(job.configs()))
        return sum(piece.generate_token_len for piece in pieces if piece.finish_reason)

    job, vocab = read_workloads(arguments.workloads)["mixed"], pipe.engine.model_config.shape.vocab
    _run_once(pipe, job)  # or the first of the two would pay for capturing the graphs
    plain = time_job(token_runner(pipe.engine), job, vocab, arguments.runs)
    return _compare("stream", plain, time_job(as_text, job, vocab, arguments.runs))


def spin(pipe: Pipeline, arguments: argparse.Namespace) -> dict[str, Any]:
    job, vocab = read_workloads(arguments.workloads)["single"], pipe.engine.model_config.shape.vocab
    alone = time_job(token_runner(pipe.engine), job, vocab, arguments.runs)
    stop = threading.Event()

    def hog() -> None:
        while not stop.is_set():
            pass

    spinner = threading.Thread(target=hog)
    spinner.start()
    try:
        return _compare("spin", alone, time_job(token_runner(pipe.engine), job, vocab, arguments.runs))
    finally:
        stop.set()
        spinner.join()


def start(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    if model.settings.get("load_format") == "random":
        write_weights(model.directory, arguments.device)
        write_tokenizer(model.directory)
    else:
        for path in model.directory.glob("*.safetensors"):  # into the page cache
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
    runs = arguments.runs or 1
    with TemporaryDirectory() as caches:
        cold, *warm = (_first_token(_FIRST_TOKEN, model, caches) for _ in range(1 + runs))
        text = Timing([_first_token(_FIRST_TEXT, model, caches) for _ in range(runs)])
    has_pytorch = find_spec("torch") is not None
    print(f"start: {cold:.2f} s with no kernels cached, {Timing(warm).seconds:.2f} s with them")
    print(f"start: {text.seconds:.2f} s for text, {'with' if has_pytorch else 'without'} PyTorch installed")
    figures = {"cold": Timing([cold]).record(), "cached": Timing(warm).record()}
    return figures | {"text": text.record() | {"has_pytorch": has_pytorch}}


def uncovered_share(spans: Iterable[tuple[float, float]]) -> float:
    """The share of the time from the first start to the last end that no span covers."""
    (first, reached), *later = sorted(spans)
    uncovered = 0.0
    for begin, end in later:
        uncovered += max(0, begin - reached)
        reached = max(reached, end)
    return uncovered / (reached - first)


def _steady_job(arguments: argparse.Namespace) -> Workload:
    """The prompts and sampling of `mixed`, with outputs of one length so that the batch stays full."""
    mixed = read_workloads(arguments.workloads)["mixed"]
    shortest = min(outputs for _, outputs in mixed.requests)
    return replace(mixed, requests=[[prompt, shortest] for prompt, _ in mixed.requests])


def _run_once(pipe: Pipeline, job: Workload) -> None:
    token_runner(pipe.engine)(job, fresh_prompts(job, pipe.engine.model_config.shape.vocab))


def _compare(name: str, plain: Timing, burdened: Timing) -> dict[str, Any]:
    cost = burdened.seconds / plain.seconds - 1
    print(f"{name}: {burdened.seconds:.3f} s against {plain.seconds:.3f} s, {cost:+.1%}")
    return {"without": plain.record(), "with": burdened.record(), "cost": round(cost, 4)}


def _first_token(program: str, model: Model, caches: str) -> float:
    settings = json.dumps(model.settings | {"load_format": "auto"})
    command = [sys.executable, "-c", program, str(model.directory), settings]
    environment = os.environ | {
        name: f"{caches}/{name}" for name in ("TMCY_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
    }
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=HERE.parent, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        error = process.stdout.readline().strip()
        seconds = time.perf_counter() - began
    if error != "null":
        raise RuntimeError(f"the process gave no token: {error or f'exit status {process.returncode}'}")
    return seconds


_ON_ONE_ENGINE: dict[str, Callable[[Pipeline, argparse.Namespace], dict[str, Any]]] = {
    "step": step,
    "stream": stream,
    "spin": spin,
    "idle": idle,  # last, since the profiler stays attached
}


def main(argv: Sequence[str] | None = None) -> None:
    measures = [*_ON_ONE_ENGINE, "start"]
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    parser.add_argument("--model", help="a shape, a directory or a hub id")
    arguments = parser.parse_args(argv)
    if "idle" in arguments.only and arguments.device != "cuda":
        parser.error("idle needs a GPU; choose the other measures with --only")

    if "start" in arguments.only:
        with prepared(arguments.model or "llama-3.1-8b", arguments) as model:
            figures = {"start": start(model, arguments)}
            save(arguments, f"host-{model.name}", open_device(arguments.device).name, figures)
    if chosen := [name for name in _ON_ONE_ENGINE if name in arguments.only]:
        model_name = arguments.model or "llama-3.2-1b"
        with prepared(model_name, arguments) as model:
            if model_name in SHAPES:
                write_tokenizer(model.directory)
            with pipeline(model.directory, model.settings) as pipe:
                for name in chosen:
                    figures = {name: _ON_ONE_ENGINE[name](pipe, arguments)}
                    save(arguments, f"host-{model.name}", pipe.engine.device.name, figures)


if __name__ == "__main__":
    main()
