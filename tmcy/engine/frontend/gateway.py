"""Carries requests from callers' threads to the engine's, and their progress back."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from tmcy.core.request import RequestState
from tmcy.core.status import Refusal, Status
from tmcy.engine.frontend.callbacks import PATIENCE, CallbackRunner
from tmcy.engine.frontend.submission import Submission
from tmcy.runtime.progress import Ending
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue

MAX_WAITING = 2**18
"""The most requests that may wait for a slot."""

_CALLBACK_GRACE = 2.0
"""Seconds that closing waits for callbacks."""


class Gateway:
    """Owns every request from submission to its end, and tells callers of its progress.

    Requests go in through `queues`, one for each replica, and news comes back through `signals`. Both
    carry tickets, so that a step loop needs no GIL. The Gateway's thread wakes readers and hands callbacks on.

    Attributes:
        on_end: called on that thread for each request that has ended.
    """

    def __init__(self, replicas: int, ffi_ctx_factory: Callable[[], object] | None) -> None:
        self.queues = [RequestQueue(MAX_WAITING) for _ in range(replicas)]
        self.signals = SignalQueue()
        self.tickets = itertools.count()
        self.on_end: Callable[[Submission], None] = lambda submission: None
        self._callbacks = CallbackRunner(ffi_ctx_factory)
        self._lock = threading.RLock()
        self._live: dict[int, Submission] = {}
        self._loads: list[set[int]] = [set() for _ in range(replicas)]
        self._refusal: tuple[Status, str] | None = None
        self._final = self._closed = self._failed = False
        self._thread = threading.Thread(target=self._serve, name="tmcy-gateway", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        """Raises Refusal if requests are being refused."""
        if refusal := self._refusal:
            raise Refusal(*refusal)

    def load(self, replica: int) -> int:
        """How many of its requests have yet to end."""
        return len(self._loads[replica])

    def submit(self, submission: Submission, *, ready: bool) -> None:
        """Queue a request. One that is not `ready` waits for `promote`. Raises Refusal."""
        spec, queue = submission.request.spec, self.queues[submission.replica]
        assert spec is not None
        with self._lock:
            self.check_open()
            self._live[submission.ticket] = submission
            self._loads[submission.replica].add(submission.ticket)
            if not queue.push(spec.ticket, spec.upload_bytes, priority=spec.priority, ready=ready):
                raise Refusal(Status.BUSY, f"{MAX_WAITING} requests are already waiting, which is the limit")

    def promote(self, submission: Submission) -> None:
        self.queues[submission.replica].promote(submission.ticket, submission.priority)

    def refuse(self, submission: Submission, refusal: Refusal) -> None:
        """End a request that was never queued."""
        with self._lock:
            if submission.request.progress.ending:
                return
            if not self._closed:
                self._live[submission.ticket] = submission
                self._end(submission, (refusal.status, str(refusal)))
                return
        submission.request.failure = refusal.status, str(refusal)
        submission.request.progress.end(Ending.FAILED)
        if submission.callback:  # no thread is left to do it
            self._callbacks.call(submission)

    def withdraw(self, submission: Submission, refusal: Refusal) -> None:
        """End a request whose preparation has failed."""
        if self._unqueue(submission):
            self._end(submission, (refusal.status, str(refusal)))

    def abandon(self, submission: Submission, refusal: Refusal) -> None:
        """End a request whose submission was cut short at an unknown point."""
        if submission.ticket not in self._live or self._unqueue(submission):
            self.refuse(submission, refusal)
        else:
            self.cancel(submission.ticket)

    def take(self, replica: int, count: int, nbytes: int) -> list[RequestState]:
        """For the engine: see `RequestQueue.take`."""
        return [self._live[ticket].request for ticket in self.queues[replica].take(count, nbytes)]

    def cancel(self, ticket: int) -> None:
        if submission := self._live.get(ticket):
            submission.request.progress.interrupt(Ending.CANCELLED)
            if self._unqueue(submission):
                self._end(submission, None)

    def cancel_all(self) -> None:
        with self._lock:
            for ticket in sorted(self._live.copy(), reverse=True):  # those that wait first, or they would start
                self.cancel(ticket)

    def set_refusal(self, status: Status, message: str, *, final: bool = False) -> None:
        """Refuse new requests from now on. A `final` refusal is never lifted or replaced."""
        with self._lock:
            if not self._final:
                self._refusal, self._final = (status, message), final

    def lift_refusal(self) -> None:
        with self._lock:
            if not self._final:
                self._refusal = None

    def fail_all(self, replica: int, message: str) -> list[Submission]:
        """Fail and return every request, now that this replica's step loop has stopped for good."""
        with self._lock:
            self._failed = True
            self.set_refusal(Status.FAIL, message, final=True)
            submissions = list(self._live.copy().values())
            for submission in submissions:
                if submission.request.progress.ending:  # the loop may have stopped before it could say so
                    if submission.replica == replica:
                        self.signals.post_end(submission.ticket)
                elif self._unqueue(submission) or submission.replica == replica:
                    self._end(submission, (Status.FAIL, message))
                else:
                    submission.request.fail(message)
        return submissions

    def close(self) -> None:
        """Deliver the last news, and stop. The step loop has stopped."""
        with self._lock:
            for submission in self._live.copy().values():
                self._end(submission, None)
            self._closed = True
        self.signals.close()
        self._thread.join()
        self._callbacks.close(_CALLBACK_GRACE)

    def _unqueue(self, submission: Submission) -> bool:
        return bool(self.queues) and self.queues[submission.replica].remove(submission.ticket, submission.priority)

    def _end(self, submission: Submission, failure: tuple[Status, str] | None) -> None:
        """End a request that the step loop does not hold: with a failure, or else as cancelled."""
        if failure:
            submission.request.failure = failure
        if submission.request.progress.end(Ending.FAILED if failure else Ending.CANCELLED):
            self.signals.post_end(submission.ticket)

    def _serve(self) -> None:
        while (news := self.signals.take(PATIENCE if self._callbacks.has_backlog else -1)) is not None:
            self._deliver(*news)

    def _deliver(self, advanced_tickets: list[int], ended_tickets: list[int]) -> None:
        ended = [submission for ticket in ended_tickets if (submission := self._live.pop(ticket, None))]
        advanced = [submission for ticket in dict.fromkeys(advanced_tickets) if (submission := self._live.get(ticket))]
        for submission in ended:
            if self._loads:
                self._loads[submission.replica].discard(submission.ticket)
            self.on_end(submission)
            if not self._failed:  # a failed engine may have left kernels that read them
                submission.request.drop_inputs()
        by_loop = defaultdict(list)
        for submission in advanced + ended:
            for future in submission.mailbox.wake():
                by_loop[future.get_loop()].append(future)
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, futures)
        due = [submission for submission in advanced if submission.streaming] + ended
        self._callbacks.schedule(submission for submission in due if submission.callback)
        self._callbacks.relieve()


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
