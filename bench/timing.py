"""How a job is timed: wall seconds from the first submission to the last token."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from tmcy import Status, TurboMind
from tmcy.benchmark.workloads import Workload

Runner = Callable[[Workload, list[list[int]]], int]
"""Runs a job on these prompts, and returns the number of tokens that it generated."""

_rng = np.random.default_rng(0)  # shared, so that no two runs in a process have the same prompts


@dataclass(frozen=True)
class Timing:
    runs: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)

    def record(self) -> dict[str, Any]:
        return {"seconds": round(self.seconds, 5), "runs": [round(run, 5) for run in self.runs]}


def fresh_prompts(job: Workload, vocab: int) -> list[list[int]]:
    return job.prompts(_rng, vocab)


def token_runner(engine: TurboMind, adapters: Sequence[str | None] = (None,), **options: Any) -> Runner:
    """Runs jobs through the token-id API, with `options` added to each request's config and `adapters` in turn."""

    def run(job: Workload, prompts: list[list[int]]) -> int:
        requests = zip(prompts, job.configs(**options), cycle(adapters))
        outputs = [engine.create_request().forward(ids, config, adapter_name=name) for ids, config, name in requests]
        for output in outputs:
            if output.wait() != Status.FINISH:
                raise RuntimeError(f"a request ended with {output.status.name}: {output.error}")
        return sum(len(output.token_ids) for output in outputs)

    return run


def time_job(run: Runner, job: Workload, vocab: int, runs: int | None) -> Timing:
    """Warm up, then time `runs` runs; by default up to five, until four seconds have passed."""
    warm_up = job.warm_up()
    run(warm_up, fresh_prompts(warm_up, vocab))
    times: list[float] = []
    while len(times) < (runs or 5) and (runs or sum(times) < 4):
        prompts = fresh_prompts(job, vocab)
        start = time.perf_counter()
        generated = run(job, prompts)
        times.append(time.perf_counter() - start)
        if generated != job.output_tokens:
            raise RuntimeError(f"the job asked for {job.output_tokens} tokens and got {generated}")
    return Timing(times)
