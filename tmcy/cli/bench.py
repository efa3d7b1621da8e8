"""Measure throughput and latency, of a model here or of any server with OpenAI's API."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from tmcy import __version__
from tmcy.benchmark import report
from tmcy.benchmark.http_client import Server
from tmcy.benchmark.load import Load, Request
from tmcy.benchmark.targets import Endpoint, engine_target, pipeline_target, server_target
from tmcy.benchmark.workloads import Workload, read_workloads
from tmcy.cli import options
from tmcy.cli.generate import add_input_arguments
from tmcy.cli.prompt_files import read_items
from tmcy.cli.requirements import pip_command
from tmcy.cli.terminal import one_line
from tmcy.core.files import parse_json
from tmcy.core.generation_config import GenerationConfig
from tmcy.turbomind import TurboMind

_DEFAULT_JOBS = ("single", "batch32", "prefill")
_CHART_TYPES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, jobs = _positive(int), read_workloads()
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=jobs,
        metavar="JOB",
        help=f"of {', '.join(jobs)} (default: {', '.join(_DEFAULT_JOBS)}; with a load, online)",
    )
    parser.add_argument(
        "--num-prompts", type=count, metavar="N", help="a job of your own (default: 32), or --input's first"
    )
    parser.add_argument("--input-len", type=count, metavar="N", help="tokens in each prompt of that job (default: 256)")
    parser.add_argument("--output-len", type=count, metavar="N", help="and in each answer (default: 128)")
    add_input_arguments(parser)
    parser.add_argument("--raw", action="store_true", help="send the input's text without the chat template")
    load = parser.add_argument_group("load", "Each value is a run of its own. Without any, all requests come at once.")
    load.add_argument(
        "--rates", "--request-rate", nargs="+", type=_positive(float), metavar="X", help="a second, or inf"
    )
    load.add_argument("--concurrency", "--max-concurrency", nargs="+", type=count, metavar="N", help="running at most")
    server = parser.add_argument_group("a server", "MODEL is then its name there, and the engine's flags do not apply.")
    server.add_argument("--url", "--base-url", metavar="URL", help="such as http://127.0.0.1:23333/v1")
    server.add_argument("--api-key", metavar="KEY", help="default: $TMCY_BENCH_API_KEY")
    server.add_argument("--chat", action="store_true", help="send jobs to /chat/completions, and not to /completions")
    server.add_argument("--extra-body", metavar="JSON", help="fields for every request; a null removes one")
    results = parser.add_argument_group("results", "The table goes to standard output.")
    results.add_argument("-o", "--json", "--output", type=Path, metavar="FILE", help="write all the figures as JSON")
    results.add_argument("--chart", type=Path, metavar="FILE", help=f"draw them, as {', '.join(_CHART_TYPES)}")
    options.add_model_arguments(parser)
    options.add_generation_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    jobs = _own_prompts(arguments) if arguments.input is not None else _workloads(arguments)
    rows: list[report.Figures] = []
    with _opened(arguments) as target:
        print(f"{arguments.model} on {target.name}", report.LEGEND, report.table_heading(), sep="\n", flush=True)
        try:
            for name, job in jobs.items():
                for row in _measure(target, name, job, arguments):
                    rows.append(row)
                    print(report.table_row(row), flush=True)
        finally:  # Ctrl-C keeps the rows that are done
            if rows:
                _save(arguments, target, rows)
    if not rows:
        raise ValueError("no job fits the context; give a smaller one with --input-len and --output-len")
    return int(any(row["failed"] for row in rows))


def _measure(
    target: Endpoint, name: str, job: Workload | list[Request], arguments: argparse.Namespace
) -> Iterator[report.Figures]:
    own_rate = None
    if isinstance(job, Workload):
        own_rate = None if arguments.concurrency else job.rate
        if job.context > (target.context or math.inf):
            print(
                f"tmcy: {name} is skipped: it needs a context of {job.context}, not {target.context}", file=sys.stderr
            )
            return
    for rate in arguments.rates or [own_rate or math.inf]:
        for concurrency in arguments.concurrency or [None]:
            load = Load(rate, concurrency)
            traces = target.run_workload(job, load) if isinstance(job, Workload) else target.run_requests(job, load)
            if errors := [trace.error for trace in traces if trace.error]:
                print(f"tmcy: {len(errors)} requests failed, the first with: {one_line(errors[0])}", file=sys.stderr)
            labels = {"job": name, "load": str(load), "rate": None if math.isinf(rate) else rate}
            yield labels | {"concurrency": concurrency} | report.figures_of(traces)


def _workloads(arguments: argparse.Namespace) -> dict[str, Workload | list[Request]]:
    if options.generation_config(arguments) != GenerationConfig() or arguments.format or arguments.column:
        raise ValueError("--format, --column and the generation flags go with --input; a job has its own settings")
    standard = read_workloads()
    jobs: dict[str, Workload | list[Request]] = {name: standard[name] for name in arguments.jobs or ()}
    if arguments.num_prompts or arguments.input_len or arguments.output_len:
        lengths = [arguments.input_len or 256, arguments.output_len or 128]
        jobs["custom"] = Workload([lengths] * (arguments.num_prompts or 32))
    return jobs or {
        name: standard[name] for name in (["online"] if arguments.rates or arguments.concurrency else _DEFAULT_JOBS)
    }


def _own_prompts(arguments: argparse.Namespace) -> dict[str, Workload | list[Request]]:
    if arguments.jobs or arguments.input_len or arguments.output_len:
        raise ValueError("--jobs, --input-len and --output-len do not go with --input; --max-new-tokens does")
    items = read_items(arguments.input, arguments.format, options.generation_config(arguments), arguments.column)
    requests = [
        Request(item.prompt, replace(item.config, n=1), not (arguments.raw or item.raw), item.arguments)
        for item in islice(items, arguments.num_prompts)
    ]
    if not requests:
        raise ValueError(f"{arguments.input} holds no prompts")
    return {"input": requests}


@contextmanager
def _opened(arguments: argparse.Namespace) -> Iterator[Endpoint]:
    config = options.engine_config(arguments)
    if arguments.url is not None:
        extra = parse_json(arguments.extra_body or "{}", "--extra-body")
        if not isinstance(extra, dict):
            raise ValueError("--extra-body must be a JSON object, in braces")
        key = arguments.api_key or os.environ.get("TMCY_BENCH_API_KEY")
        with server_target(Server(arguments.url, arguments.model, key, extra), arguments.chat) as target:
            yield target
    elif arguments.api_key or arguments.chat or arguments.extra_body:
        raise ValueError("--api-key, --chat and --extra-body go with --url")
    elif config.nnodes > 1:
        raise ValueError("to measure several nodes, start `tmcy serve` on them and give its --url")
    elif arguments.input is None:  # token ids need no tokenizer, so a config.json with random weights will do
        with TurboMind.from_pretrained(arguments.model, config) as engine:
            yield engine_target(engine)
    else:
        with options.model_opener(arguments, one_reader=True) as opened:
            yield pipeline_target(opened())


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the measuring, which may take long. An earlier result may be replaced, and nothing else."""
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}")
    if arguments.json and arguments.json.is_file() and arguments.json.stat().st_size:
        with arguments.json.open("rb") as stream:
            if b'"tmcy_bench"' not in stream.read(32):
                raise ValueError(f"{arguments.json} exists, and holds something other than a benchmark's results")
    if arguments.chart and arguments.chart.suffix.lower() not in _CHART_TYPES:
        raise ValueError(f"the chart's name must end in one of {', '.join(_CHART_TYPES)}")
    if arguments.chart and find_spec("matplotlib") is None:
        raise ValueError(f"a chart needs matplotlib; run: {pip_command('install', 'matplotlib')}")


def _save(arguments: argparse.Namespace, target: Endpoint, rows: list[report.Figures]) -> None:
    if arguments.json:
        result = {"tmcy_bench": __version__, "model": arguments.model, "target": target.name, "results": rows}
        arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    if arguments.chart:
        report.draw_chart(rows, f"{arguments.model}\non {target.name}", arguments.chart)


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:  # argparse shows this name when it raises
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        return value

    return positive_number
