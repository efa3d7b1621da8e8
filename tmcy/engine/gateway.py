"""The door between callers' threads and the engine's."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from tmcy.core.status import Refusal, Status
from tmcy.engine.callbacks import PATIENCE, CallbackRunner
from tmcy.engine.limits import MAX_WAITING
from tmcy.engine.request import Request
from tmcy.runtime.progress import Ending
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue

_CALLBACK_GRACE = 2.0
"""Seconds that closing waits for callbacks."""


class Gateway:
    """Owns every request from submission to its end, and tells callers of its progress.

    Requests go in through `queue` and news comes back through `signals`, both by ticket, so that the
    step loop needs no GIL for either. The Gateway's thread wakes the readers and hands callbacks on.

    Attributes:
        on_end: called on that thread for each request that has ended.
    """

    def __init__(self, ffi_ctx_factory: Callable[[], object] | None) -> None:
        self.queue = RequestQueue(MAX_WAITING)
        self.signals = SignalQueue()
        self.tickets = itertools.count()
        self.on_end: Callable[[Request], None] = lambda request: None
        self._callbacks = CallbackRunner(ffi_ctx_factory)
        self._lock = threading.RLock()
        self._live: dict[int, Request] = {}
        self._refusal: tuple[Status, str] | None = None
        self._final = self._closed = False
        self._thread = threading.Thread(target=self._serve, name="tmcy-gateway", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        """Raises Refusal if requests are being refused."""
        if refusal := self._refusal:
            raise Refusal(*refusal)

    def submit(self, request: Request, *, ready: bool) -> None:
        """Queue a request. One that is not `ready` waits for `queue.promote`. Raises Refusal."""
        assert request.work is not None
        with self._lock:
            self.check_open()
            self._live[request.ticket] = request
            if not self.queue.push(request.ticket, request.work.staged_bytes, ready=ready):
                raise Refusal(Status.BUSY, f"{self.queue.capacity} requests are already waiting, which is the limit")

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
        if self.queue.remove(request.ticket):
            self._end(request, (refusal.status, str(refusal)))

    def abandon(self, request: Request, refusal: Refusal) -> None:
        """End a request whose submission was cut short at an unknown point."""
        if request.ticket not in self._live or self.queue.remove(request.ticket):
            self.refuse(request, refusal)
        else:
            self.cancel(request.ticket)

    def take(self, count: int, nbytes: int) -> list[Request]:
        """For the engine: see `RequestQueue.take`."""
        return [self._live[ticket] for ticket in self.queue.take(count, nbytes)]

    def cancel(self, ticket: int) -> None:
        if request := self._live.get(ticket):
            request.ledger.progress.interrupt(Ending.CANCELLED)
            if self.queue.remove(ticket):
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

    def fail_all(self, message: str) -> list[Request]:
        """End and return every request, now that the step loop has stopped for good."""
        with self._lock:
            self.set_refusal(Status.FAIL, message, final=True)
            requests = list(self._live.copy().values())
            for request in requests:
                self.queue.remove(request.ticket)
                if not request.ledger.progress.ending:
                    self._end(request, (Status.FAIL, message))
                else:  # the loop may have stopped before it could say so
                    self.signals.post_end(request.ticket)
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
