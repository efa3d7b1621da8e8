"""Carries out an exchange over one connection: admission, generation, and the bytes that go back."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing

from starlette.responses import Response as HttpResponse
from starlette.types import Receive, Scope, Send

from tmcy.pipeline import Response
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.exchange import Exchange

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # tells a proxy to pass each event on at once
]

_MANY_TOKENS = 256
"""Writing out more tokens than this at once is left to a thread."""


class Reply(HttpResponse):
    """A response that is generated while it is sent, and abandoned as soon as the client leaves.

    Generating and sending are two tasks, so a client that stops reading keeps no turn. Its pieces are
    merged in the outbox until it reads again. Making a Reply tokenises the prompts, so do it on a thread.
    """

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._arrival = time.perf_counter()
        self._exchange = exchange
        self._service = service = exchange.service
        service.admission.check(exchange.prompts, exchange.n)
        self._work = exchange.work()
        self._outbox: dict[tuple[int, int], Response] = {}  # by prompt and choice
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generating = asyncio.ensure_future(self._generate())
        generating.add_done_callback(lambda _: self._news.set())
        write = self._write_events if self._exchange.streams else self._write_body
        writing = asyncio.ensure_future(write(generating, scope, receive, send))
        departure = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        tasks = (generating, writing, departure)
        try:
            await asyncio.wait((writing, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not writing.cancelled():
            writing.result()

    async def _generate(self) -> None:
        exchange, service, outbox = self._exchange, self._service, self._outbox
        stopwatch = service.metrics.stopwatch(self._arrival, exchange.in_pieces)
        turn = service.admission.turn(self._work, exchange.prompts * exchange.n, exchange.request.session_id)
        async with turn, aclosing(self._work.async_responses()) as pieces:
            service.log.watch()
            async for piece in pieces:
                key = piece.index, piece.choice
                stopwatch.note(key, piece)
                if piece.error_code is not None:
                    raise ApiError.from_pipeline(piece.error_code, piece.error_message or piece.error_code)
                outbox[key] = outbox[key].extend(piece) if key in outbox else piece
                self._news.set()

    async def _write_body(self, generating: asyncio.Future[None], scope: Scope, receive: Receive, send: Send) -> None:
        await generating
        body = await asyncio.to_thread(self._exchange.body, [self._outbox[key] for key in sorted(self._outbox)])
        await HttpResponse(body, media_type="application/json")(scope, receive, send)

    async def _write_events(self, generating: asyncio.Future[None], scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits for the first piece, so that a request that the engine refuses gets a plain error."""
        exchange, outbox, finished = self._exchange, self._outbox, []
        await self._news.wait()
        if generating.done():
            await generating
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while outbox or not generating.done():
            if not outbox:
                self._news.clear()
                await self._news.wait()
                continue
            piece = outbox.pop(next(iter(outbox)))
            if piece.finish_reason is not None:
                finished.append(piece)
            is_long = len(piece.token_ids) > _MANY_TOKENS or piece.prompt_logprobs is not None
            if events := await asyncio.to_thread(exchange.events, piece) if is_long else exchange.events(piece):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        try:
            await generating
            ending = await asyncio.to_thread(exchange.last_events, finished)
        except ApiError as error:
            self._service.log.refused(scope, error)
            ending = exchange.error_events(error)
        await send({"type": "http.response.body", "body": ending.encode()})
