"""Runs a stream of jobs, a bounded number at a time, and yields their responses as they come."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from functools import partial
from queue import SimpleQueue

from tmcy.pipeline.answer import Answer
from tmcy.pipeline.job import Job
from tmcy.pipeline.response import Response

News = Answer | Response
"""An answer that may have something to read, or the response to a prompt that never became a job."""


class Batch:
    """One pass over `jobs`, by `responses` or `async_responses`.

    Jobs are drawn only as room appears, so the input may be endless. Leaving the pass early, for any
    reason, cancels what is running. If drawing a job raises, the running answers finish first.
    """

    def __init__(self, jobs: Iterable[Job | Response], make_answer: Callable[[Job], Answer], window: int) -> None:
        self._jobs = iter(jobs)
        self._make_answer = make_answer
        self._window = window
        self._unfinished = 0
        self._running: set[Answer] = set()
        self._drawing = True
        self._aborted = False
        self._input_error: Exception | None = None

    def responses(self) -> Generator[Response, None, None]:
        news: SimpleQueue[News] = SimpleQueue()
        try:
            while True:
                self._top_up(news.put)
                if not self._unfinished:
                    break
                if (response := self._read(news.get())) is not None:
                    yield response
        finally:
            self._abandon()
        if self._input_error is not None:
            raise self._input_error

    async def async_responses(self) -> AsyncGenerator[Response, None]:
        news: asyncio.Queue[News] = asyncio.Queue()
        notify = partial(_Courier.of_running_loop().send, news)
        try:
            while True:
                if self._has_room():
                    await asyncio.to_thread(self._top_up, notify)  # tokenising and compiling would block the loop
                if not self._unfinished:
                    break
                item = await news.get()
                is_slow = isinstance(item, Answer) and item.is_slow_to_read
                if (response := await asyncio.to_thread(self._read, item) if is_slow else self._read(item)) is not None:
                    yield response
        finally:
            self._abandon()
        if self._input_error is not None:
            raise self._input_error

    def abort(self) -> None:
        """Ends every answer, running or still to come, with `finish_reason` "abort". Any thread may call it."""
        self._aborted = True
        for answer in list(self._running):
            answer.cancel()

    def _has_room(self) -> bool:
        return self._drawing and self._unfinished < self._window

    def _top_up(self, notify: Callable[[News], None]) -> None:
        while self._has_room():
            try:
                job = next(self._jobs, None)
            except Exception as error:
                job, self._input_error = None, error
            if job is None:
                self._drawing = False
                return
            self._unfinished += 1
            if isinstance(job, Response):
                notify(job)
                continue
            answer = self._make_answer(job)
            self._running.add(answer)
            answer.start(notify)
            if self._aborted:  # perhaps by another thread, while this one was submitting
                answer.cancel()

    def _read(self, item: News) -> Response | None:
        response = item if isinstance(item, Response) else item.read()
        if response is not None and response.finish_reason is not None:
            self._unfinished -= 1
            if isinstance(item, Answer):
                self._running.remove(item)
        return response

    def _abandon(self) -> None:
        self._drawing, self._aborted = False, True
        for answer in list(self._running):
            answer.cancel()


class _Courier:
    """Carries news from the engine's thread to an event loop.

    Waking a loop takes a system call. One step brings news for every running request, and they share one.
    """

    _of_thread = threading.local()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bag: deque[tuple[asyncio.Queue[News], News]] = deque()
        self._on_its_way = False

    @classmethod
    def of_running_loop(cls) -> _Courier:
        loop, courier = asyncio.get_running_loop(), getattr(cls._of_thread, "courier", None)
        if courier is None or courier._loop is not loop:
            courier = cls._of_thread.courier = cls(loop)
        return courier

    def send(self, queue: asyncio.Queue[News], item: News) -> None:
        self._bag.append((queue, item))
        if not self._on_its_way:
            self._on_its_way = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._on_its_way = False  # first, so that nothing sent from now on can be left in the bag
        while self._bag:
            queue, item = self._bag.popleft()
            queue.put_nowait(item)
