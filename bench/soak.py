"""A long mixed load: is any request lost, does memory grow, and does a deep queue cost more?

python -m bench.soak [MODEL] [--requests 100000] [--threads 8]

A tenth of the requests are invalid and a tenth are cancelled. The others mix greedy and sampled
decoding, penalties, logprobs, shared prefixes, sessions, streaming and tensors.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.results import save
from bench.suite import Model, argument_parser, prepared
from tmcy import GenerationConfig, RequestOutput, ScheduleMetrics, SessionParam, Status, TurboMind
from tmcy.backend.rounding import ceil_div

ROUNDS = 10
WINDOW = 48
"""Requests that each thread keeps open."""

PATIENCE = 60.0
"""A request that takes longer than this many seconds counts as lost."""

_OPTIONS: list[dict[str, Any]] = [
    {},
    {"do_sample": True, "top_k": 40, "top_p": 0.9},
    {"do_sample": True, "repetition_penalty": 1.2, "logit_bias": {5: 2.0}},
    {"logprobs": 3},
]


class Client:
    """One thread's load, and its tally of how the requests ended."""

    def __init__(self, engine: TurboMind, number: int) -> None:
        self.tally: Counter[str] = Counter()
        self._engine, self._number = engine, number
        self._rng = np.random.default_rng(number)
        self._shared = np.random.default_rng(0).integers(0, engine.vocab_size, 128).tolist()
        self._sent = 0

    def run(self, count: int) -> None:
        pending: deque[tuple[RequestOutput, str, int, threading.Event]] = deque()
        for _ in range(count):
            pending.append(self._submit())
            if len(pending) > 8 and pending[-9][1] == "cancelled":  # by now it may be at any stage
                pending[-9][0].cancel()
            if len(pending) > WINDOW:
                self._settle(*pending.popleft())
        while pending:
            self._settle(*pending.popleft())

    def _submit(self) -> tuple[RequestOutput, str, int, threading.Event]:
        rng, self._sent = self._rng, self._sent + 1
        kind = {0: "invalid", 5: "cancelled"}.get(self._sent % 10, "plain")
        ids = rng.integers(0, self._engine.vocab_size, rng.integers(1, 64)).tolist()
        if rng.random() < 0.3:
            ids = self._shared + ids
        if kind == "invalid":
            ids[-1] = self._engine.vocab_size
        options = dict(_OPTIONS[rng.integers(len(_OPTIONS))])
        if rng.random() < 0.01:
            options |= {"output_last_hidden_state": "generation", "prompt_logprobs": 0}
        count, ended = int(rng.integers(1, 24)), threading.Event()
        output = self._engine.create_request().forward(
            ids,
            GenerationConfig(max_new_tokens=count, ignore_eos=True, **options),
            session=SessionParam(self._number << 32 | self._sent) if rng.random() < 0.1 else None,
            stream_output=rng.random() < 0.1,
            callback=ended.set,
        )
        return output, kind, count, ended

    def _settle(self, output: RequestOutput, kind: str, count: int, called: threading.Event) -> None:
        if kind == "cancelled":
            output.cancel()
        status = output.wait(PATIENCE)
        whole = status == Status.FINISH and len(output.token_ids) == count
        right = (
            status == Status.INVALID if kind == "invalid" else whole or (kind, status) == ("cancelled", Status.CANCEL)
        )
        self.tally[status.name if right and called.wait(PATIENCE) else "lost"] += 1


def measure(model: Model, requests: int = 100_000, threads: int = 8, depths: Sequence[int] = (1000, 10_000)) -> dict:
    """Memory is read after each of ten rounds. Graphs and caches fill during the first ones."""
    with model.open(enable_prefix_caching=True, session_len=512) as engine, ThreadPoolExecutor(threads) as pool:
        clients = [Client(engine, number) for number in range(threads)]
        host, device, graphs, start = [], [], [], time.perf_counter()
        for number in range(1, ROUNDS + 1):
            list(pool.map(partial(Client.run, count=ceil_div(requests, ROUNDS * threads)), clients))
            gc.collect()
            host.append(round(_resident_bytes() / 2**20, 1))
            graphs.append(_metrics(engine).graph_captures)
            with engine.device.activate():
                device.append(round(engine.device.free_bytes() / 2**20, 1))
            print(
                f"round {number}: {time.perf_counter() - start:.1f} s, {host[-1]} MiB resident, "
                f"{device[-1]} MiB free on the device, {graphs[-1]} graphs captured, "
                f"{sum(client.tally['lost'] for client in clients)} lost",
                flush=True,
            )
        seconds, left = time.perf_counter() - start, _metrics(engine)
        _host_time(engine, depths[0])  # captures the graphs of this load
        return {
            "card": engine.device.name,
            "endings": {"lost": 0} | dict(sum((client.tally for client in clients), Counter())),
            "seconds": round(seconds, 1),
            "left_behind": {"sequences": left.total_seqs, "blocks": left.active_blocks},
            "host_resident_mib": host,
            "device_free_mib": device,
            "graph_captures": graphs,
            "host_microseconds_by_depth": {str(depth): round(1e6 * _host_time(engine, depth), 1) for depth in depths},
        }


def _host_time(engine: TurboMind, depth: int) -> float:
    """Seconds for each request, in `forward` and on the engine's thread, when `depth` of them wait at once."""
    config, request = GenerationConfig(max_new_tokens=4, ignore_eos=True), engine.create_request()
    engine.update_weights({}, finished=False)  # an open update holds the queue
    before, start = _metrics(engine), time.perf_counter()
    outputs = [request.forward([index % engine.vocab_size], config) for index in range(depth)]
    submitting = time.perf_counter() - start
    engine.update_weights({})
    if any(output.wait() != Status.FINISH for output in reversed(outputs)):
        raise RuntimeError("a waiting request did not finish")
    return (submitting + _metrics(engine).host_seconds - before.host_seconds) / depth


def _metrics(engine: TurboMind) -> ScheduleMetrics:
    metrics = engine.get_schedule_metrics(0)
    assert metrics is not None, "the soak needs enable_metrics"
    return metrics


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3-0.6b", help="a shape, a directory or a hub id")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="+", default=[1000, 10_000], help="of the waiting queue")
    arguments = parser.parse_args(argv)
    with prepared(arguments.model, arguments) as model:
        figures = measure(model, arguments.requests, arguments.threads, arguments.depths)
    for name, value in figures.items():
        print(f"{name}: {value}")
    save(arguments, f"soak-{model.name}", figures.pop("card"), figures)
    if figures["endings"]["lost"] or any(figures["left_behind"].values()):
        sys.exit("requests were lost or left behind")


if __name__ == "__main__":
    main()
