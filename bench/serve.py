"""A job over streaming HTTP, beside the same job through the token-id API, on one engine.

python -m bench.serve [MODEL] [--job mixed] [--clients 4]

The server runs in this process and the clients in others. Each side is timed once, unless --runs says more.
"""

from __future__ import annotations

import multiprocessing
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from bench.results import save
from bench.suite import SHAPES, argument_parser, prepared
from bench.timing import Timing, fresh_prompts, time_job, token_runner
from bench.tokenizer import write_tokenizer
from tmcy import Pipeline, pipeline
from tmcy.benchmark.http_client import Server
from tmcy.benchmark.load import Load, Request, Trace, run_load
from tmcy.benchmark.report import figures_of
from tmcy.benchmark.workloads import Workload, read_workloads
from tmcy.serve import server
from tmcy.serve.settings import ServerSettings

_HEAD_START = 0.3  # seconds for the clients to receive their requests, before the clock starts


@contextmanager
def serving(pipe: Pipeline) -> Iterator[int]:
    """Yields the port."""
    app = server.make_server(pipe, ServerSettings("bench", model_defaults=False, drain_seconds=1))
    with server.listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=(app, listener), daemon=True)
        thread.start()
        try:
            yield port
        finally:
            app.should_exit = True
            thread.join()


def stream_share(port: int, requests: list[Request], start: float) -> list[Trace]:
    """One client process's part of a job. All its requests are sent at the time `start`."""
    with Server(f"http://127.0.0.1:{port}", "bench").sender() as send:
        return run_load(send, requests, Load(), start)


def _start_client() -> None:
    """Imports this module in a process of the pool, and keeps it busy so that the pool starts another."""
    time.sleep(1)


def stream_job(pool: Executor, clients: int, port: int, job: Workload, vocab: int) -> list[Trace]:
    requests = list(map(Request, fresh_prompts(job, vocab), job.configs()))
    start = time.monotonic() + _HEAD_START
    shares = [pool.submit(stream_share, port, requests[client::clients], start) for client in range(clients)]
    traces = [trace for share in shares for trace in share.result(timeout=600)]
    for trace in traces:
        if trace.error:
            raise RuntimeError(f"a request failed: {trace.error}")
    if (generated := sum(trace.output_tokens for trace in traces)) != job.output_tokens:
        raise RuntimeError(f"the job asked for {job.output_tokens} tokens and got {generated}")
    return traces


def summarise(library: Timing, runs: list[list[Trace]], job: Workload) -> dict[str, Any]:
    http = Timing([figures_of(traces)["seconds"] for traces in runs])
    every = [trace for traces in runs for trace in traces]
    latencies = figures_of(every)
    return {
        "library": library.record() | {"tokens_per_second": round(job.output_tokens / library.seconds)},
        "http": http.record() | {"tokens_per_second": round(job.output_tokens / http.seconds)},
        "share_of_library": round(library.seconds / http.seconds, 3),
        "first_token_ms": {rank: latencies[f"first_{rank}"] for rank in ("p50", "p99")},
        "between_events_ms": {rank: latencies.get(f"gap_{rank}") for rank in ("p50", "p99")},
        # Above 1, the server fell behind the engine and sent several tokens in one event.
        "tokens_per_event": round(job.output_tokens * len(runs) / sum(len(trace.pieces) for trace in every), 2),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="llama-3.1-8b", help="a shape, a directory or a hub id")
    parser.add_argument("--job", default="mixed")
    parser.add_argument("--clients", type=int, default=4, help="processes that share the requests")
    arguments = parser.parse_args(argv)
    jobs, clients, runs = read_workloads(arguments.workloads), arguments.clients, arguments.runs or 1
    if arguments.job not in jobs:
        parser.error(f"--job must be one of {', '.join(jobs)}")
    job = jobs[arguments.job]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(clients, spawn) as pool, prepared(arguments.model, arguments) as model:
        for _ in range(clients):
            pool.submit(_start_client)  # starts the processes while the model loads
        if arguments.model in SHAPES:
            write_tokenizer(model.directory)
        with pipeline(model.directory, model.settings) as pipe, serving(pipe) as port:
            vocab = pipe.engine.vocab_size
            stream_job(pool, clients, port, job.warm_up(), vocab)  # first, so that a fault shows before any long run
            library = time_job(token_runner(pipe.engine), job, vocab, runs)
            figures = summarise(library, [stream_job(pool, clients, port, job, vocab) for _ in range(runs)], job)
            for name, figure in figures.items():
                print(f"{name:<18} {figure}")
            save(arguments, f"serve-{model.name}", pipe.engine.device.name, {arguments.job: figures})


if __name__ == "__main__":
    main()
