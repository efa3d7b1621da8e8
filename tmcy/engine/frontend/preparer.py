"""Slow work that must come before a request is queued."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class Preparer:
    """A thread that runs jobs in order, so that neither the caller nor the engine waits for them."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        """`job` must not raise."""
        self._jobs.put(job)

    def close(self, timeout: float) -> None:
        self._jobs.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the caller's arrays
