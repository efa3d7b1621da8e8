"""Times jobs through the token-id API, beside the peers' recorded times, the targets and the roofline.

python -m bench.run   # three dense shapes, and the jobs that they have targets for
python -m bench.run llama-3.2-1b --jobs single batch32 --runs 1
python -m bench.run Qwen/Qwen3-0.6B --transformers   # your own model, beside transformers
python -m bench.run llama-3.1-8b-awq llama-3.1-8b-fp8 qwen3-30b-a3b-12l
python -m bench.run qwen3-0.6b --jobs mixed --engine '{"quant_policy": 8}'   # saved as qwen3-0.6b+kv8
python -m bench.run llama-3.1-8b+eagle3   # speculation, with forced acceptance

The peers' times, the targets and the roofline are for one H100 80GB HBM3, whatever runs this.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from bench.results import save
from bench.roofline import roofline
from bench.suite import DENSE_SHAPES, SHAPES, Model, argument_parser, prepared, recorded
from bench.timing import time_job, token_runner
from tmcy import TurboMind
from tmcy.benchmark.load import Load
from tmcy.benchmark.report import figures_of
from tmcy.benchmark.targets import engine_target
from tmcy.benchmark.workloads import Workload, read_workloads
from tmcy.checkpoint import CheckpointError
from tmcy.core.engine_config import parse_engine_config
from tmcy.engine.worker.weight_store import model_config
from tmcy.models.config import ModelConfig

_TIMES = ("seconds", "target", "turbomind", "vllm", "roofline", "transformers")
_HEADINGS = ("tmcy", "target", "TurboMind", "vLLM", "roofline", "transformers", "tokens/s", "peer/tmcy")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    shapes = ", ".join(SHAPES)
    parser.add_argument("models", nargs="*", default=DENSE_SHAPES, help=f"directories, hub ids or shapes: {shapes}")
    parser.add_argument(
        "--jobs", nargs="+", help="which jobs to run (default: those with a target or a peer, or else all)"
    )
    parser.add_argument("--transformers", action="store_true", help="time transformers too, once per job")
    arguments = parser.parse_args(argv)
    jobs = read_workloads(arguments.workloads)
    if unknown := set(arguments.jobs or ()) - set(jobs):
        parser.error(f"there is no job {unknown.pop()}; the jobs are {', '.join(jobs)}")

    print(_line("seconds", "", _HEADINGS))
    for name in arguments.models:
        try:
            with prepared(name, arguments) as model:
                known = [job for job in jobs if _recorded_cell(model.name, job, jobs[job])]
                measure(model, {job: jobs[job] for job in arguments.jobs or known or jobs}, arguments)
        except CheckpointError as error:
            sys.exit(f"{name}: {error}")


def measure(model: Model, jobs: dict[str, Workload], arguments: argparse.Namespace) -> None:
    """Print and save each cell as soon as it is known."""
    config = model_config(model.directory, parse_engine_config(model.settings))
    context = min(model.settings["session_len"], config.context_length)
    for name, job in list(jobs.items()):
        if (needed := job.context) > context:
            print(_line(model.name, name, [f"skipped: it needs a context of {needed}, and the model has {context}"]))
            del jobs[name]
    cells = {name: _references(model.name, name, job, config) for name, job in jobs.items()}
    if model.forced_acceptance is not None:
        print(f"{model.name}: acceptance is forced to {model.forced_acceptance} drafts a step")
        cells = {name: cell | {"forced_acceptance": model.forced_acceptance} for name, cell in cells.items()}
    if arguments.transformers:
        for name, seconds in _time_transformers(model, jobs, config).items():
            cells[name]["transformers"] = round(seconds, 5)

    # The jobs with a prefix or a rate are about serving, so they have the prefix cache, as the peers did.
    for serving in (False, True):
        if not (chosen := {name: job for name, job in jobs.items() if bool(job.prefix or job.rate) == serving}):
            continue
        caching = arguments.engine.get("enable_prefix_caching", serving)
        with model.open(session_len=context, enable_prefix_caching=caching) as engine:
            for name, job in chosen.items():
                if job.rate:
                    cell = _latencies(engine, job, job.rate) | cells[name]
                    print(*_latency_lines(model.name, name, cell), sep="\n", flush=True)
                else:
                    cell = time_job(token_runner(engine), job, engine.vocab_size, arguments.runs).record() | cells[name]
                    print(_line(model.name, name, _columns(cell, job)), flush=True)
                save(arguments, model.name, engine.device.name, {name: cell})


def _latencies(engine: TurboMind, job: Workload, rate: float) -> dict[str, Any]:
    figures = figures_of(engine_target(engine).run_workload(job, Load(rate)))
    if figures.get("output_tokens") != job.output_tokens:
        raise RuntimeError(f"the job asked for {job.output_tokens} tokens and got {figures.get('output_tokens', 0)}")
    return figures


def _references(model: str, name: str, job: Workload, config: ModelConfig) -> dict[str, Any]:
    least = roofline(config, job)
    return {"roofline": least and round(least, 4)} | _recorded_cell(model, name, job)


def _recorded_cell(model: str, name: str, job: Workload) -> dict[str, Any]:
    """The peers' times and the target, for a standard job that has any."""
    if job != read_workloads().get(name):
        return {}
    target = recorded("targets").get(model, {}).get(name)
    return recorded("peers").get(model, {}).get(name, {}) | ({"target": target} if target else {})


def _time_transformers(model: Model, jobs: dict[str, Workload], config: ModelConfig) -> dict[str, float]:
    from bench.baseline import transformers_runner

    times = {}
    with transformers_runner(model, config.shape.dtype.name) as run:
        for name, job in jobs.items():
            if job.rate:
                continue
            try:
                times[name] = time_job(run, job, config.shape.vocab, runs=1).seconds
            except MemoryError as error:
                print(_line(model.name, name, [f"transformers failed: {error}"]))
    return times


def _columns(cell: dict[str, Any], job: Workload) -> list[str]:
    peers = [cell[peer] for peer in ("turbomind", "vllm") if peer in cell]
    return [
        *(f"{cell[key]:.4g}" if cell.get(key) else "-" for key in _TIMES),
        f"{job.output_tokens / cell['seconds']:,.0f}",
        f"{min(peers) / cell['seconds']:.2f}" if peers else "-",
    ]


def _latency_lines(model: str, name: str, cell: dict[str, Any]) -> list[str]:
    lines = [_line(model, name, ["milliseconds"])]
    for key in (f"{measure}_p{rank}" for measure in ("first", "per_token", "gap") for rank in (50, 99)):
        values = [cell.get(key), *(cell.get(source, {}).get(key) for source in ("target", "turbomind", "vllm"))]
        lines.append(_line(f"  {key}", "", [f"{value:.4g}" if value else "-" for value in values]))
    return lines


def _line(model: str, job: str, columns: Sequence[str]) -> str:
    return f"{model:<18} {job:<8}" + "".join(f" {column:>12}" for column in columns)


if __name__ == "__main__":
    main()
