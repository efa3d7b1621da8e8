"""What two features cost or save: JSON schemas on `batch32`, and the prefix cache on `prefill`.

python -m bench.features [MODEL] [--only schema cache]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import Any

from bench.results import save
from bench.suite import SHAPES, argument_parser, prepared
from bench.timing import Timing, fresh_prompts, time_job, token_runner
from bench.tokenizer import write_tokenizer
from tmcy import TurboMind
from tmcy.benchmark.workloads import read_workloads


def _records(text: dict[str, Any]) -> dict[str, Any]:
    """More records than a job has room for, so that the grammar is at work until the last token."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "active": {"type": "boolean"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 64}


# Random weights hardly ever close a string. Bounded ones force them through the structure, which costs more.
SCHEMAS = {
    "records": _records({"type": "string", "maxLength": 40}),
    "open_strings": _records({"type": "string"}),
}


def schema(engine: TurboMind, arguments: argparse.Namespace) -> dict[str, Any]:
    job, vocab = read_workloads(arguments.workloads)["batch32"], engine.model_config.shape.vocab
    free = time_job(token_runner(engine), job, vocab, arguments.runs)
    figures = {"free": free.record()}
    for name, body in SCHEMAS.items():
        response_format = {"type": "json_schema", "json_schema": {"name": name, "schema": body}}
        guided = time_job(token_runner(engine, response_format=response_format), job, vocab, arguments.runs)
        share = free.seconds / guided.seconds
        figures[name] = guided.record() | {"share_of_free": round(share, 3)}
        print(f"batch32, schema {name}: {guided.seconds:.3f} s, {share:.1%} of the free speed ({free.seconds:.3f} s)")
    return figures


def cache(engine: TurboMind, arguments: argparse.Namespace) -> dict[str, Any]:
    job = read_workloads(arguments.workloads)["prefill"]

    def first_token(prompt: list[int]) -> tuple[float, int]:
        start = time.perf_counter()
        output = engine.create_request().forward(prompt, next(job.configs()))
        output.wait()
        if output.error:
            raise RuntimeError(output.error)
        return time.perf_counter() - start, output.metrics.cached_tokens

    colds, hits = [], []
    for _ in range(1 + (arguments.runs or 3)):  # the first pair warms up
        prompt = fresh_prompts(job, engine.model_config.shape.vocab)[0]
        colds.append(first_token(prompt)[0])
        seconds, cached_tokens = first_token(prompt)
        hits.append(seconds)
    cold, hit = Timing(colds[1:]), Timing(hits[1:])
    gain = cold.seconds / hit.seconds
    print(f"first token: {cold.seconds:.4f} s cold, {hit.seconds:.4f} s with {cached_tokens} cached: {gain:.1f}×")
    return {"cold": cold.record(), "cached": hit.record(), "cached_tokens": cached_tokens, "gain": round(gain, 1)}


def main(argv: Sequence[str] | None = None) -> None:
    measures = {"schema": schema, "cache": cache}
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="llama-3.1-8b", help="a shape, a directory or a hub id")
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    arguments = parser.parse_args(argv)
    with prepared(arguments.model, arguments) as model:
        if arguments.model in SHAPES and "schema" in arguments.only:
            write_tokenizer(model.directory)
        with model.open(enable_prefix_caching=True) as engine:
            for name in arguments.only:
                save(arguments, f"features-{model.name}", engine.device.name, {name: measures[name](engine, arguments)})


if __name__ == "__main__":
    main()
