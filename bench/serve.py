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

import numpy as np

from bench.http_client import Stream, stream_all
from bench.results import save
from bench.suite import SHAPES, Job, argument_parser, prepared, read_jobs
from bench.timing import Timing, fresh_prompts, time_job, token_runner
from bench.tokenizer import write_tokenizer
from tmcy import Pipeline, pipeline
from tmcy.serve import server
from tmcy.serve.settings import ServerSettings

_HEAD_START = 0.3  # seconds for the clients to receive and encode their requests, before the clock starts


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


def stream_job(pool: Executor, clients: int, port: int, job: Job, vocab: int) -> tuple[float, list[Stream]]:
    """When the requests were sent, and their streams."""
    settings = {"model": "bench", "ignore_eos": True, **(job.sampling or {"temperature": 0})}
    requests = zip(fresh_prompts(job, vocab), job.requests, strict=True)
    bodies = [settings | {"prompt": prompt, "max_tokens": outputs} for prompt, (_, outputs) in requests]
    start = time.monotonic() + _HEAD_START
    shares = [pool.submit(stream_all, port, bodies[client::clients], start) for client in range(clients)]
    streams = [stream for share in shares for stream in share.result(timeout=600)]
    if (generated := sum(stream.tokens for stream in streams)) != job.output_tokens:
        raise RuntimeError(f"the job asked for {job.output_tokens} tokens and got {generated}")
    return start, streams


def summarise(library: Timing, runs: list[tuple[float, list[Stream]]], job: Job) -> dict[str, Any]:
    http = Timing([max(stream.arrivals[-1] for stream in streams) - start for start, streams in runs])
    firsts = [stream.arrivals[0] - start for start, streams in runs for stream in streams]
    gaps = np.concatenate([np.diff(stream.arrivals) for _, streams in runs for stream in streams])
    return {
        "library": library.record() | {"tokens_per_second": round(job.output_tokens / library.seconds)},
        "http": http.record() | {"tokens_per_second": round(job.output_tokens / http.seconds)},
        "share_of_library": round(library.seconds / http.seconds, 3),
        "first_token_ms": _percentiles(np.array(firsts)),
        "between_events_ms": _percentiles(gaps),
        # Above 1, the server fell behind the engine and sent several tokens in one event.
        "tokens_per_event": round(job.output_tokens * len(runs) / (len(gaps) + len(firsts)), 2),
    }


def _percentiles(seconds: np.ndarray) -> dict[str, float]:
    return {f"p{rank}": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in (50, 99) if len(seconds)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="llama-3.1-8b", help="a shape, a directory or a hub id")
    parser.add_argument("--job", default="mixed")
    parser.add_argument("--clients", type=int, default=4, help="processes that share the requests")
    arguments = parser.parse_args(argv)
    jobs, clients, runs = read_jobs(arguments.workloads), arguments.clients, arguments.runs or 1
    if arguments.job not in jobs:
        parser.error(f"--job must be one of {', '.join(jobs)}")
    job = jobs[arguments.job]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(clients, spawn) as pool, prepared(arguments.model, arguments) as model:
        for _ in range(clients):
            pool.submit(stream_all, 0, [], time.monotonic() + 1)  # starts the processes while the model loads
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
