"""The queue: how many answers the server owes, and which requests may use the engine."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Protocol

from tmcy.pipeline import Response
from tmcy.serve.core.errors import ApiError
from tmcy.serve.settings import ServerSettings


class Work(Protocol):
    """What one request asks of the engine, as the pipeline's `Batch` offers it."""

    def async_responses(self) -> AsyncGenerator[Response, None]:
        """Starts it. Leaving early cancels what is running."""

    def abort(self) -> None: ...


class Admission:
    """Only the event loop changes it. Any thread may `check` and `abort`.

    Attributes:
        answers: Those that are running or waiting.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        limit = settings.max_concurrent_requests
        self._turns = asyncio.Semaphore(limit) if limit else nullcontext()
        self._session_ids: dict[Work, int | None] = {}
        self.answers = 0

    def check(self, prompts: int, n: int) -> None:
        """Refuses a request that is too large for the queue, or that finds it full."""
        answers, limit = prompts * n, self._settings.max_queue
        if n > self._settings.max_choices:
            raise ApiError(400, f"n is {n}, and the limit is {self._settings.max_choices}", param="n")
        if answers > limit:
            raise ApiError(400, f"the request asks for {answers} answers, and the limit is {limit}")
        if self.answers + answers > limit:
            raise ApiError(429, f"the queue is full, at its limit of {limit} answers; try again shortly", "queue_full")

    @asynccontextmanager
    async def turn(self, work: Work, answers: int, session_id: int | None) -> AsyncIterator[None]:
        """Holds a request's place in the queue, and waits until it may use the engine."""
        self.check(answers, 1)
        self.answers += answers
        self._session_ids[work] = session_id
        try:
            async with self._turns:
                yield
        finally:
            self.answers -= answers
            del self._session_ids[work]

    def abort(self, session_id: int | None) -> int:
        """Aborts the requests that gave this id, or all of them for None. Returns how many there were."""
        chosen = [work for work, given in self._session_ids.copy().items() if session_id in (None, given)]
        for work in chosen:
            work.abort()
        return len(chosen)
