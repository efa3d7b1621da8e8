"""A thread pool for llguidance's work, which cannot be interrupted."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tmcy.text.grammar import trial

T = TypeVar("T")

_IDLE_SECONDS = 10
_FINISH_SECONDS = 2
_stack_size_lock = threading.Lock()
_pools: weakref.WeakSet[DaemonPool] = weakref.WeakSet()


class DaemonPool:
    """Unlike ThreadPoolExecutor's, its threads delay the interpreter's exit only briefly, and end when they are idle.

    Their stacks are several times the trial's, so a grammar that has passed there cannot overflow them.
    """

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        self._name, self._max_threads = name, max_threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        lock = threading.RLock()
        self._changed, self._finished = threading.Condition(lock), threading.Condition(lock)
        self._threads = self._running = 0
        self._closed = False
        _pools.add(self)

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
        self.finish()

    def finish(self) -> None:
        """Waits a short while for the jobs to end, as must be done before the interpreter exits.

        Python ends a thread that wants the GIL back after that by unwinding it, which crashes inside llguidance.
        """
        with self._finished:
            self._finished.wait_for(lambda: not self._jobs and not self._running, _FINISH_SECONDS)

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
            self._finished.notify_all()
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        return True


def _finish_pools() -> None:
    for pool in list(_pools):
        pool.finish()


# At exit the newest finalizers run first, so this follows each sandbox's, which makes the waiting grammars fail.
weakref.finalize(_pools, _finish_pools)
os.register_at_fork(after_in_child=_pools.clear)  # a child has none of the threads
