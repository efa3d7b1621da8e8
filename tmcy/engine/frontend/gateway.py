"""The door between callers' threads and the engine's."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from tmcy.core.status import Refusal, Status
from tmcy.engine.frontend.callbacks import PATIENCE, CallbackRunner
from tmcy.engine.frontend.request import Request
from tmcy.engine.worker.limits import MAX_WAITING
from tmcy.runtime.progress import Ending
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue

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
        self.on_end: Callable[[Request], None] = lambda request: None
        self._callbacks = CallbackRunner(ffi_ctx_factory)
        self._lock = threading.RLock()
        self._live: dict[int, Request] = {}
        self._loads: list[set[int]] = [set() for _ in range(replicas)]
        self._refusal: tuple[Status, str] | None = None
        self._final = self._closed = False
        self._thread = threading.Thread(target=self._serve, name="tmcy-gateway", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        """Raises Refusal if requests are being refused."""
        if refusal := self._refusal:
            raise Refusal(*refusal)

    def load(self, replica: int) -> int:
        """How many of its requests have yet to end."""
        return len(self._loads[replica])

    def submit(self, request: Request, *, ready: bool) -> None:
        """Queue a request. One that is not `ready` waits for `promote`. Raises Refusal."""
        assert request.work is not None
        with self._lock:
            self.check_open()
            self._live[request.ticket] = request
            self._loads[request.replica].add(request.ticket)
            if not self.queues[request.replica].push(request.ticket, request.work.staged_bytes, ready=ready):
                raise Refusal(Status.BUSY, f"{MAX_WAITING} requests are already waiting, which is the limit")

    def promote(self, request: Request) -> None:
        self.queues[request.replica].promote(request.ticket)

    def refuse(self, request: Request, refusal: Refusal) -> None:
        """End a request that was never queued."""
        with self._lock:
            if request.ledger.progress.ending:
                return
            if not self._closed:
                self._live[request.ticket] = request
                self._end(request, (refusal.status, str(refusal)))
                return
        request.ledger.failure = refusal.status, str(refusal)
        request.ledger.progress.end(Ending.FAILED)
        if request.callback:  # no thread is left to do it
            self._callbacks.call(request)

    def withdraw(self, request: Request, refusal: Refusal) -> None:
        """End a request whose preparation has failed."""
        if self._unqueue(request):
            self._end(request, (refusal.status, str(refusal)))

    def abandon(self, request: Request, refusal: Refusal) -> None:
        """End a request whose submission was cut short at an unknown point."""
        if request.ticket not in self._live or self._unqueue(request):
            self.refuse(request, refusal)
        else:
            self.cancel(request.ticket)

    def take(self, replica: int, count: int, nbytes: int) -> list[Request]:
        """For the engine: see `RequestQueue.take`."""
        return [self._live[ticket] for ticket in self.queues[replica].take(count, nbytes)]

    def cancel(self, ticket: int) -> None:
        if request := self._live.get(ticket):
            request.ledger.progress.interrupt(Ending.CANCELLED)
            if self._unqueue(request):
                self._end(request, None)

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

    def fail_all(self, replica: int, message: str) -> list[Request]:
        """Fail and return every request, now that this replica's step loop has stopped for good."""
        with self._lock:
            self.set_refusal(Status.FAIL, message, final=True)
            requests = list(self._live.copy().values())
            for request in requests:
                if request.ledger.progress.ending:  # the loop may have stopped before it could say so
                    if request.replica == replica:
                        self.signals.post_end(request.ticket)
                elif self._unqueue(request) or request.replica == replica:
                    self._end(request, (Status.FAIL, message))
                else:
                    request.ledger.fail(message)
        return requests

    def close(self) -> None:
        """Deliver the last news, and stop. The step loop has stopped."""
        with self._lock:
            for request in self._live.copy().values():
                self._end(request, None)
            self._closed = True
        self.signals.close()
        self._thread.join()
        self._callbacks.close(_CALLBACK_GRACE)

    def _unqueue(self, request: Request) -> bool:
        return bool(self.queues) and self.queues[request.replica].remove(request.ticket)

    def _end(self, request: Request, failure: tuple[Status, str] | None) -> None:
        """End a request that the step loop does not hold: with a failure, or else as cancelled."""
        if failure:
            request.ledger.failure = failure
        if request.ledger.progress.end(Ending.FAILED if failure else Ending.CANCELLED):
            self.signals.post_end(request.ticket)

    def _serve(self) -> None:
        while (news := self.signals.take(PATIENCE if self._callbacks.has_backlog else -1)) is not None:
            self._deliver(*news)

    def _deliver(self, advanced_tickets: list[int], ended_tickets: list[int]) -> None:
        ended = [request for ticket in ended_tickets if (request := self._live.pop(ticket, None))]
        advanced = [request for ticket in dict.fromkeys(advanced_tickets) if (request := self._live.get(ticket))]
        for request in ended:
            if self._loads:
                self._loads[request.replica].discard(request.ticket)
            self.on_end(request)
        by_loop = defaultdict(list)
        for request in advanced + ended:
            for future in request.ledger.wake():
                by_loop[future.get_loop()].append(future)
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, futures)
        due = [request for request in advanced if request.streaming] + ended
        self._callbacks.schedule(request for request in due if request.callback)
        self._callbacks.relieve()


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
