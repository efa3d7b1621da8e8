"""Starts, reuses and ends the processes that run `trial.py`."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tmcy.text.grammar import trial

_IDLE_PROCESSES = 2
_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"

_LIMITS: dict[int, str] = {
    signal.SIGSEGV: f"is too deep: its chains of references overflow {trial.STACK_BYTES >> 20} MiB of stack",
    signal.SIGABRT: f"needs more than {trial.MEMORY_BYTES >> 20} MiB to compile",
    signal.SIGPROF: f"takes more than {trial.CPU_SECONDS} seconds to compile",
}

Process = subprocess.Popen[bytes]


class Sandbox:
    """Translates grammars where they can do no harm. Any thread may use it, and each gets a process to itself."""

    def __init__(self, special_tokens: Mapping[str, int], vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._greeting = json.dumps({"special_tokens": special_tokens, "vocab_size": vocab_size, "eos_ids": eos_ids})
        self._lock = threading.Lock()
        self._idle: list[Process] = []
        self._busy: set[Process] = set()
        self._end_idle = weakref.finalize(self, _end_all, self._idle)

    def translate(self, response_format: str) -> str:
        """llguidance's grammar for a `response_format` in JSON, known to compile. Otherwise raises ValueError."""
        with self._lock:
            if not self._end_idle.alive:
                raise ValueError("the grammar compiler is closed")
            process = self._idle.pop() if self._idle else None
            if process is None or process.poll() is not None:
                process, response_format = _start(), f"{self._greeting}\n{response_format}"
            self._busy.add(process)
        line = _ask(process, response_format)
        answered = line.endswith(b"\n")
        with self._lock:
            self._busy.remove(process)
            if keep := answered and self._end_idle.alive and len(self._idle) < _IDLE_PROCESSES:
                self._idle.append(process)
        if not answered:
            status = process.wait()
            _end(process)
            reason = _LIMITS.get(-status, f"could not be compiled: the compiler ended with status {status}")
            raise ValueError(f"response_format {reason}")
        if not keep:
            _end(process)
        answer = json.loads(line)
        if "error" in answer:
            raise ValueError(answer["error"])
        return answer["grammar"]

    def close(self) -> None:
        with self._lock:
            self._end_idle()
            for process in self._busy:
                process.kill()


def _start() -> Process:
    """A process that ends when its input does. Its own session keeps a terminal's Ctrl-C from it."""
    command = [sys.executable, "-S", "-c", _START, trial.__file__, *map(str, sys.path)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _ask(process: Process, request: str) -> bytes:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(request.encode() + b"\n")
        process.stdin.flush()
    return process.stdout.readline()


def _end(process: Process) -> None:
    with suppress(BrokenPipeError), process:  # leaving it closes the pipes and waits
        process.kill()


def _end_all(processes: list[Process]) -> None:
    while processes:
        _end(processes.pop())
