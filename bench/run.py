"""Times jobs through the token-id API, beside the peers' recorded times, the targets and the roofline.

python -m bench.run                                  # three dense shapes, five jobs
python -m bench.run llama-3.2-1b --jobs single batch32 --runs 1
python -m bench.run Qwen/Qwen3-0.6B --transformers   # your own model, beside transformers
python -m bench.run llama-3.1-8b-awq llama-3.1-8b-fp8 qwen3-30b-a3b-12l
python -m bench.run qwen3-0.6b --jobs mixed --engine '{"quant_policy": 8}'   # saved as qwen3-0.6b+kv8

The peers' times, the targets and the roofline are for one H100 80GB HBM3, whatever runs this.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from bench.results import save
from bench.roofline import roofline
from bench.suite import DENSE_SHAPES, SHAPES, Job, Model, argument_parser, prepared, read_jobs, recorded
from bench.timing import time_job, token_runner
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
    parser.add_argument("--jobs", nargs="+", help="which jobs to run (default: all)")
    parser.add_argument("--transformers", action="store_true", help="time transformers too, once per job")
    arguments = parser.parse_args(argv)
    jobs = read_jobs(arguments.workloads)
    if unknown := set(arguments.jobs or ()) - set(jobs):
        parser.error(f"there is no job {unknown.pop()}; the jobs are {', '.join(jobs)}")

    print(_line("seconds", "", _HEADINGS))
    for name in arguments.models:
        try:
            with prepared(name, arguments) as model:
                measure(model, {job: jobs[job] for job in arguments.jobs or jobs}, arguments)
        except CheckpointError as error:
            sys.exit(f"{name}: {error}")


def measure(model: Model, jobs: dict[str, Job], arguments: argparse.Namespace) -> None:
    """Print and save each cell as soon as it is known."""
    config = model_config(model.directory, parse_engine_config(model.settings))
    context = min(model.settings["session_len"], config.context_length)
    for name, job in list(jobs.items()):
        if (needed := max(map(sum, job.requests))) > context:
            print(_line(model.name, name, [f"skipped: it needs a context of {needed}, and the model has {context}"]))
            del jobs[name]
    cells = {name: _references(model.name, name, job, config) for name, job in jobs.items()}
    if arguments.transformers:
        for name, seconds in _time_transformers(model, jobs, config).items():
            cells[name]["transformers"] = round(seconds, 5)

    with model.open(session_len=context) as engine:
        for name, job in jobs.items():
            cell = time_job(token_runner(engine), job, config.shape.vocab, arguments.runs).record() | cells[name]
            print(_line(model.name, name, _columns(cell, job)), flush=True)
            save(arguments, model.name, engine.device.name, {name: cell})


def _references(model: str, name: str, job: Job, config: ModelConfig) -> dict[str, Any]:
    least = roofline(config, job)
    references = {"roofline": least and round(least, 4)}
    if job == read_jobs().get(name) and model in recorded("peers"):
        references |= recorded("peers")[model][name] | {"target": recorded("targets")[model][name]}
    return references


def _time_transformers(model: Model, jobs: dict[str, Job], config: ModelConfig) -> dict[str, float]:
    from bench.baseline import transformers_runner

    times = {}
    with transformers_runner(model, config.shape.dtype.name) as run:
        for name, job in jobs.items():
            try:
                times[name] = time_job(run, job, config.shape.vocab, runs=1).seconds
            except MemoryError as error:
                print(_line(model.name, name, [f"transformers failed: {error}"]))
    return times


def _columns(cell: dict[str, Any], job: Job) -> list[str]:
    peers = [cell[peer] for peer in ("turbomind", "vllm") if peer in cell]
    return [
        *(f"{cell[key]:.4g}" if cell.get(key) else "-" for key in _TIMES),
        f"{job.output_tokens / cell['seconds']:,.0f}",
        f"{min(peers) / cell['seconds']:.2f}" if peers else "-",
    ]


def _line(model: str, job: str, columns: Sequence[str]) -> str:
    return f"{model:<18} {job:<8}" + "".join(f" {column:>12}" for column in columns)


if __name__ == "__main__":
    main()
