"""Runs callers' callbacks where they can hold up nothing else."""

from __future__ import annotations

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

from tmcy.engine.frontend.submission import Submission

logger = logging.getLogger(__name__)

PATIENCE = 0.1
"""Seconds that one callback may keep the others waiting."""

_MAX_THREADS = 64


class CallbackRunner:
    """One thread calls back, in order. When a callback stalls it, `relieve` starts another in its place.

    One request's callbacks never overlap, and news that arrives while one waits or runs makes one more call.

    Args:
        ffi_ctx_factory: its result is entered around each callback, or if it is no context manager, held.
    """

    def __init__(self, ffi_ctx_factory: Callable[[], object] | None) -> None:
        self._ffi_ctx_factory = ffi_ctx_factory or nullcontext
        self._changed = threading.Condition()
        self._pending: OrderedDict[Submission, None] = OrderedDict()
        self._running: set[Submission] = set()
        self._threads: list[threading.Thread] = []  # the last is the one on duty
        self._busy_since: float | None = None
        self._closed = False
        self._start_thread()

    @property
    def has_backlog(self) -> bool:
        return bool(self._pending)

    def schedule(self, submissions: Iterable[Submission]) -> None:
        with self._changed:
            self._pending.update(dict.fromkeys(submissions))
            self._changed.notify_all()

    def relieve(self) -> None:
        """See to it that a thread is free for the callbacks that wait."""
        with self._changed:
            stalled = self._busy_since is not None and time.monotonic() - self._busy_since > PATIENCE
            if stalled and self._next() and len(self._threads) < _MAX_THREADS:
                with suppress(RuntimeError):  # the process is exiting, or out of threads: they wait their turn
                    self._start_thread()

    def close(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for the callbacks that are due. The threads end after the last."""
        deadline = time.monotonic() + timeout
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            while set(self._threads) - {threading.current_thread()} or self._next():
                if time.monotonic() > deadline:
                    return
                self.relieve()
                self._changed.wait(PATIENCE)

    def call(self, submission: Submission) -> None:
        """Call back now, unless the caller has already seen the request's state."""
        state = submission.mailbox.peek()
        if submission.announced is not None and state in (submission.announced, submission.mailbox.consumed):
            return
        submission.announced = state
        try:
            context = self._ffi_ctx_factory()
            with context if isinstance(context, AbstractContextManager) else nullcontext():
                if submission.callback is not None:
                    submission.callback()
        except BaseException:  # even SystemExit must not end the thread
            logger.exception("A request's callback raised")

    def _start_thread(self) -> None:
        with self._changed:
            thread = threading.Thread(target=self._serve, name="tmcy-callbacks", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._busy_since = None

    def _next(self) -> Submission | None:
        return next((submission for submission in self._pending if submission not in self._running), None)

    def _serve(self) -> None:
        while self._call_next():
            pass
        with self._changed:
            self._threads.remove(threading.current_thread())
            self._changed.notify_all()

    def _call_next(self) -> bool:
        """False when this thread is no longer needed."""
        thread = threading.current_thread()
        with self._changed:
            while not (submission := self._next()):
                if self._closed and not self._pending:
                    return False
                self._changed.wait()
            del self._pending[submission]
            self._running.add(submission)
            self._busy_since = time.monotonic()
        self.call(submission)
        with self._changed:
            self._running.remove(submission)
            if self._threads[-1] is thread:
                self._busy_since = None
                return True
            self._changed.notify_all()
            return False
