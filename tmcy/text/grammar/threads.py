"""A thread pool for llguidance's work, which cannot be interrupted."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tmcy.text.grammar import trial

T = TypeVar("T")

_IDLE_SECONDS = 10
_stack_size_lock = threading.Lock()


class DaemonPool:
    """Unlike ThreadPoolExecutor's, its threads never delay the interpreter's exit, and end when they are idle.

    Their stacks are several times the trial's, so a grammar that has passed there cannot overflow them.
    """

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        self._name, self._max_threads = name, max_threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._threads = self._running = 0
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._threads < min(self._running + len(self._jobs) + 1, self._max_threads):
                self._start_thread()
            self._jobs.append((future, job))
            self._changed.notify()
        return future

    def close(self) -> None:
        """Each thread ends as soon as no job is left for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _start_thread(self) -> None:
        with _stack_size_lock:
            usual = threading.stack_size(4 * trial.STACK_BYTES)
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            finally:
                threading.stack_size(usual)
        self._threads += 1

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed, _IDLE_SECONDS)
            if not self._jobs:
                self._threads -= 1
                return False
            future, job = self._jobs.popleft()
            self._running += 1
        result, error = None, None
        try:
            result = job()
        except BaseException as caught:  # a panic in Rust is no Exception
            error = caught
        with self._changed:  # before the caller hears, so that its next job finds this thread free
            self._running -= 1
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        return True
