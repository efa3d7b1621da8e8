"""What the caller holds of a request."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core.logprobs import as_dicts
from tmcy.core.request import RequestState
from tmcy.core.status import Status
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.frontend.submission import Mailbox
from tmcy.runtime.request_metrics import RequestMetrics


class RequestOutput:
    """A request's results, as they arrive. Any thread may read them, at any time, also after the engine has closed.

    `wait()` and `await` give the final status. Iterating, with or without `async`, gives each generated
    id as it comes. Leaving an iteration early, or cancelling the task that awaits, cancels the request.
    """

    def __init__(self, request: RequestState, mailbox: Mailbox, device: Device, cancel: Callable[[int], None]) -> None:
        self.state = mailbox
        self._request = request
        self._progress = request.progress
        self._device = device
        self._cancel = cancel
        self._logprobs: list[dict[int, float]] | None = None
        self._prompt_logprobs: list[dict[int, float]] | None = None

    def __repr__(self) -> str:
        error = f", error={self.error!r}" if self.error else ""
        return f"RequestOutput(status={self.status.name}, {self._progress.generated} tokens{error})"

    @property
    def ticket(self) -> int:
        """Its number among the engine's requests, in order of submission."""
        return self._progress.ticket

    @property
    def status(self) -> Status:
        return self._request.status

    @property
    def done(self) -> bool:
        """Whether it has ended. From then on nothing here changes, and the engine holds nothing for it."""
        return bool(self._progress.ending)

    @property
    def finish_reason(self) -> str | None:
        """None while it runs, then "stop", "length", "abort" or "error"."""
        return self._request.explain(self._progress.ending)[0]

    @property
    def error(self) -> str | None:
        return self._request.explain(self._progress.ending)[1]

    @property
    def metrics(self) -> RequestMetrics:
        return self._progress.metrics

    @property
    def weight_version(self) -> int | None:
        """The version of the weights that computed all of it; None until it has a slot."""
        return self._request.weight_version

    @property
    def token_ids(self) -> list[int]:
        """The generated ids, the stop token included."""
        return self._progress.tokens()

    def tokens(self, start: int) -> list[int]:
        """`token_ids[start:]`, without copying the rest."""
        return self._progress.tokens(start)

    @property
    def logprobs(self) -> list[dict[int, float]] | None:
        """If asked for, a dict for each generated token: its own id first, then the likeliest."""
        if self._request.wants_logprobs and self._logprobs is None:
            if not self.done:
                return self._progress.logprobs()
            self._logprobs = self._progress.logprobs()
        return self._logprobs

    def logprobs_from(self, start: int) -> list[dict[int, float]]:
        """`logprobs[start:]`, without building the rest."""
        return self._progress.logprobs(start)

    @property
    def prompt_logprobs(self) -> list[dict[int, float]] | None:
        """If asked for, a dict like those of `logprobs` for each id after the first, or after `logprob_start_len`."""
        span = self._request.outputs.scores
        if self._prompt_logprobs is None and span:
            entries = span.array[: max(0, self._progress.positions - span.start)]
            with self._device.activate():
                scores = as_dicts(self._device.to_host(entries))
            if len(scores) < len(span.array):
                return scores
            self._prompt_logprobs = scores
        return self._prompt_logprobs

    @property
    def tensors(self) -> TensorMap:
        """The device arrays that were asked for.

        "logits" and "last_hidden_state" have a row for each position so far, and "hidden_states" has such rows
        for each layer. "pooled" is there once the whole input has been computed.
        """
        outputs, positions = self._request.outputs, self._progress.positions
        spans = {"logits": outputs.logits, "last_hidden_state": outputs.hidden}
        tensors = {name: span.array[: max(0, positions - span.start)] for name, span in spans.items() if span}
        if outputs.layers:
            tensors["hidden_states"] = outputs.layers.array[:, : max(0, positions - outputs.layers.start)]
        if outputs.pooled and positions >= outputs.pooled.end:
            tensors["pooled"] = outputs.pooled.vectors[-1]
        return TensorMap(tensors)

    def cancel(self) -> None:
        """End it soon with CANCEL, keeping what it has generated. Harmless once it has ended."""
        self._cancel(self.ticket)

    def wait(self, timeout: float | None = None) -> Status:
        """Block until it has ended, or for `timeout` seconds: then the status is still OK."""
        if not self.done:
            with self.state.changed:
                self.state.changed.wait_for(lambda: self.done, timeout and min(timeout, threading.TIMEOUT_MAX))
        return self.status

    def __await__(self) -> Generator[Any, None, Status]:
        return self._end().__await__()

    def chunks(self) -> Generator[list[int], None, None]:
        """The generated ids from the first, in lists of as many as have arrived."""
        seen = 0
        self._progress.watch()
        try:
            while True:
                with self.state.changed:
                    while not self._has_news(seen):
                        self.state.changed.wait()
                if not (new := self._progress.tokens(seen)):
                    return
                seen += len(new)
                yield new
        finally:
            self.cancel()

    async def async_chunks(self) -> AsyncGenerator[list[int], None]:
        """Like `chunks`."""
        seen = 0
        self._progress.watch()
        try:
            while True:
                await self._news(seen)
                if not (new := self._progress.tokens(seen)):
                    return
                seen += len(new)
                yield new
        finally:
            self.cancel()

    def __iter__(self) -> Iterator[int]:
        with closing(self.chunks()) as chunks:
            for chunk in chunks:
                yield from chunk

    async def __aiter__(self) -> AsyncIterator[int]:
        async with aclosing(self.async_chunks()) as chunks:
            async for chunk in chunks:
                for token in chunk:
                    yield token

    def _has_news(self, seen: float) -> bool:
        return self.done or self._progress.generated > seen

    async def _news(self, seen: float) -> None:
        while True:
            with self.state.changed:
                if self._has_news(seen):
                    return
                future = asyncio.get_running_loop().create_future()
                self.state.futures.append(future)
            await future

    async def _end(self) -> Status:
        try:
            await self._news(math.inf)
        finally:
            self.cancel()
        return self.status
