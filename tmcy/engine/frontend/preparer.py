"""Slow work that must come before a request can run."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Preparer:
    """A thread that runs tasks in order. Unlike an executor's, it does not hold up the interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((task, future))
        return future

    def close(self, timeout: float) -> None:
        self._tasks.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while self._run_next():  # the task holds the caller's arrays, so it must not outlive its turn
            pass

    def _run_next(self) -> bool:
        if not (entry := self._tasks.get()):
            return False
        task, future = entry
        try:
            task()
        except Exception as error:
            future.set_exception(error.with_traceback(None))
        else:
            future.set_result(None)
        return True
