"""Carries out an exchange over one connection: admission, generation, and the bytes that go back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext

from starlette.responses import Response as HttpResponse
from starlette.types import Receive, Scope, Send

from tmcy.pipeline import Response
from tmcy.serve.errors import ApiError, encode_json
from tmcy.serve.exchange import Exchange
from tmcy.serve.metrics import Metrics
from tmcy.serve.settings import ServerSettings

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # tells a proxy to pass each event on at once
]


class Admission:
    """Counts the answers that the server owes. Only the event loop touches it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        limit = settings.max_concurrent_requests
        self._turns = asyncio.Semaphore(limit) if limit else nullcontext()
        self.answers = 0

    @asynccontextmanager
    async def place(self, prompts: int, n: int) -> AsyncIterator[None]:
        answers, limit = prompts * n, self._settings.max_queue
        if n > self._settings.max_choices:
            raise ApiError(400, f"n is {n}, and the limit is {self._settings.max_choices}", param="n")
        if answers > limit:
            raise ApiError(400, f"the request asks for {answers} answers, and the limit is {limit}")
        if self.answers + answers > limit:
            raise ApiError(429, f"the queue is full, at its limit of {limit} answers; try again shortly", "queue_full")
        self.answers += answers
        try:
            async with self._turns:
                yield
        finally:
            self.answers -= answers


class Reply(HttpResponse):
    """A response that is generated while it is sent, and abandoned as soon as the client leaves."""

    def __init__(self, exchange: Exchange, admission: Admission, metrics: Metrics) -> None:
        super().__init__()
        self._exchange = exchange
        self._admission = admission
        self._metrics = metrics
        self._arrival = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.ensure_future(self._work(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait((working, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            working.cancel()
            await asyncio.wait((working,))
        if not working.cancelled():
            working.result()

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        try:
            async with self._admission.place(exchange.prompts, exchange.n), aclosing(self._generate()) as pieces:
                if exchange.request.stream:
                    await self._stream(pieces, send)
                    return
                body = await asyncio.to_thread(exchange.body, [whole async for whole in pieces])
                response = HttpResponse(body, media_type="application/json")
        except ApiError as error:
            self._metrics.refused(error.status)
            response = error.response()
        await response(scope, receive, send)

    async def _generate(self) -> AsyncGenerator[Response, None]:
        exchange = self._exchange
        try:
            jobs = await asyncio.to_thread(exchange.jobs)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        async with aclosing(exchange.pipe.batch(jobs, exchange.in_pieces).async_responses()) as pieces:
            async for piece in pieces:
                if piece.finish_reason is not None:
                    self._metrics.finished(piece, time.perf_counter() - self._arrival)
                    if piece.error_code is not None:
                        raise ApiError.from_pipeline(piece.error_code, piece.error_message or piece.error_code)
                yield piece

    async def _stream(self, pieces: AsyncIterator[Response], send: Send) -> None:
        """The status waits for the first piece, so that a request that the engine refuses gets a plain error."""
        exchange, finished = self._exchange, []
        piece: Response | None = await anext(pieces)
        self._metrics.first_token(time.perf_counter() - self._arrival)
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while piece is not None:
                if events := exchange.events(piece):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                if piece.finish_reason is not None:
                    finished.append(piece)
                piece = await anext(pieces, None)
            ending = exchange.last_events(finished)
        except ApiError as error:
            ending = f"data: {encode_json(error.body)}\n\ndata: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending.encode()})
