"""What a hostile request costs everybody else: a neighbour stream's worst gap between tokens, and /health's latency.

python -m bench.hostile [MODEL] [--device cpu] [--only NAME ...] [--memory-gib 4]

It starts a server of its own on loopback, and kills it if it grows by more than the memory cap. The
default model is a tiny one with random weights. The exit status is 1 if any case misses a limit.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.hostile_requests import CASES, completion
from bench.results import save
from bench.suite import SHAPES, Model, argument_parser, prepared
from bench.tokenizer import write_tokenizer

LIMIT_SECONDS = 0.1
"""On the growth of the worst gap, and on /health."""

PATIENCE_SECONDS, HUNG_UP = 15, 499
"""A hostile client hangs up after so long, which is recorded as this status."""

SETTINGS = {"session_len": 4096, "max_batch_size": 16, "cache_max_entry_count": 256}
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "vocab_size": 32768,
    "max_position_embeddings": 4096,
    "eos_token_id": 2,
}


class Watcher:
    """Keeps a stream running on the server, asks for /health every 20 ms, and notes the server's memory."""

    def __init__(self, process: subprocess.Popen[str], port: int, cap_bytes: float) -> None:
        self._process, self._port = process, port
        self._cap = (start := _resident_bytes(process.pid)) + cap_bytes
        self._start_bytes = start
        self._token_times: list[float] = []
        self._probes: list[tuple[float, float, int]] = []  # when, /health's seconds, and the bytes
        for loop in (self._stream, self._probe):
            threading.Thread(target=self._until_gone, args=(loop,), daemon=True).start()

    def figures(self, start: float, end: float) -> dict[str, float]:
        """Of that stretch of time. A gap or a probe that reaches into it counts whole."""
        while self._process.poll() is None and min(self._token_times[-1:] + [self._probes[-1][0]]) <= end:
            time.sleep(0.01)
        times = np.array([*self._token_times, time.monotonic()])
        gaps = np.diff(times)[(times[1:] >= start) & (times[:-1] <= end)]
        probes = [(seconds, size) for when, seconds, size in self._probes if start <= when + seconds and when <= end]
        return {
            "worst_gap_s": round(float(gaps.max()), 3),
            "worst_health_s": round(max(seconds for seconds, _ in probes), 3),
            "grown_mib": round((max(size for _, size in probes) - self._start_bytes) / 2**20),
        }

    def _stream(self) -> None:
        """The wait for a new stream's first token counts as a gap too."""
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            body = completion(prompt=[5, 6], max_tokens=1000, ignore_eos=True, stream=True, temperature=0)
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if b'"text"' in line:
                    self._token_times.append(time.monotonic())

    def _probe(self) -> None:
        if (size := _resident_bytes(self._process.pid)) > self._cap:
            print("the server has passed the memory cap", file=sys.stderr)
            self._process.kill()
        start = time.monotonic()
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/health")
            connection.getresponse().read()
        self._probes.append((start, time.monotonic() - start, size))
        time.sleep(0.02)

    def _until_gone(self, loop: Callable[[], None]) -> None:
        while self._process.poll() is None:
            try:
                loop()
            except (OSError, HTTPException):
                time.sleep(0.02)


def _resident_bytes(pid: int) -> int:
    """Of a process and its children, which compile grammars. 0 once it has gone."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        children = [child for task in Path(f"/proc/{pid}/task").iterdir() for child in _children(task)]
    except OSError:
        return 0
    return own + sum(map(_resident_bytes, children))


def _children(task: Path) -> list[int]:
    try:
        return list(map(int, (task / "children").read_text().split()))
    except OSError:  # the thread has ended
        return []


def attack(port: int, name: str) -> tuple[float, float, list[tuple[int, float]]]:
    """Sends a case's requests together. Returns the start, the end, and each one's status and seconds."""

    def send(request: tuple[str, bytes, float]) -> tuple[int, float]:
        path, body, delay = request
        time.sleep(delay)
        sent = time.monotonic()
        status = HUNG_UP
        with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)) as connection, suppress(TimeoutError):
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
            status = response.status
        return status, round(time.monotonic() - sent, 3)

    requests = CASES[name]()
    with ThreadPoolExecutor(len(requests)) as pool:
        start = time.monotonic()
        answers = list(pool.map(send, requests))
    return start, time.monotonic(), answers


@contextmanager
def _model(arguments: argparse.Namespace) -> Iterator[Model]:
    if arguments.model is not None:
        with prepared(arguments.model, arguments) as model:
            if arguments.model in SHAPES:
                write_tokenizer(model.directory)
            yield model
        return
    with TemporaryDirectory(prefix="tmcy-bench-") as directory:
        Path(directory, "config.json").write_text(json.dumps(TINY))
        write_tokenizer(Path(directory))
        yield Model("tiny", Path(directory), {"device": arguments.device, "load_format": "random"})


@contextmanager
def _server(model: Model, changes: dict[str, Any]) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """The process and its port."""
    with TemporaryDirectory(prefix="tmcy-bench-") as directory:
        config, template = Path(directory, "engine.json"), Path(directory, "chat.jinja")
        config.write_text(json.dumps(model.settings | SETTINGS | changes))
        template.write_text("{{ tools }}{% for message in messages %}{{ message.content }}\n{% endfor %}")
        flags = f"--port 0 --model-name bench --log-level error --config {config} --chat-template {template}"
        command = [sys.executable, "-m", "tmcy", "serve", str(model.directory), *flags.split()]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr is not None
                for line in process.stderr:
                    if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                        threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                        yield process, int(address[1])
                        return
                    sys.stderr.write(line)
                raise RuntimeError("the server did not start")
            finally:
                process.kill()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", help="a shape, a directory or a hub id")
    parser.add_argument("--only", nargs="+", choices=CASES, default=[name for name in CASES if name != "warm-up"])
    parser.add_argument("--memory-gib", type=float, default=4, help="how much the server may grow")
    parser.add_argument("--quiet-seconds", type=float, default=3, help="the length of the baseline")
    arguments = parser.parse_args(argv)
    sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # building bodies would stall the watcher
    with sender, _model(arguments) as model, _server(model, arguments.engine) as (process, port):
        watcher = Watcher(process, port, arguments.memory_gib * 2**30)
        *_, warm, _ = sender.submit(attack, port, "warm-up").result()
        time.sleep(arguments.quiet_seconds)
        quiet = watcher.figures(warm, time.monotonic())
        figures: dict[str, Any] = {"quiet": quiet}
        print(f"{'quiet':<22} {quiet}")
        for name in arguments.only:
            start, end, answers = sender.submit(attack, port, name).result()
            seen = watcher.figures(start, end + 0.2)  # freeing what a request held may stall too
            growth, statuses = seen["worst_gap_s"] - quiet["worst_gap_s"], sorted({status for status, _ in answers})
            held = max(growth, seen["worst_health_s"]) <= LIMIT_SECONDS and statuses[-1] < 500
            figures[name] = seen | {"statuses": statuses, "last_answer_s": answers[-1][1], "held": held}
            print(f"{name:<22} {figures[name]}", flush=True)
        save(arguments, f"hostile-{model.name}", arguments.device, figures)
    return 0 if all(figures[name]["held"] for name in arguments.only) else 1


if __name__ == "__main__":
    sys.exit(main())
