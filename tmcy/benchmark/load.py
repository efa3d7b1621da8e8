"""Sends requests at the times that a load prescribes, and collects what happened to each."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tmcy.core.generation_config import GenerationConfig


@dataclass(frozen=True)
class Request:
    """A prompt in any of the pipeline's forms. `templated` and `arguments` are as the pipeline takes them."""

    prompt: Any
    config: GenerationConfig
    templated: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trace:
    """One streamed answer. Times are by `time.monotonic`, which all the processes of a machine share.

    Attributes:
        sent: When it was due, so that a client that falls behind hides no delay.
        pieces: When each piece with tokens arrived.
        first_piece_tokens: How many the first one held. Over HTTP that is unknown, and taken to be 1.
        cached_tokens: Those of the prompt that came from a prefix cache.
    """

    sent: float
    pieces: list[float] = field(default_factory=list)
    first_piece_tokens: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


Send = Callable[[Request, Trace], Awaitable[None]]
"""Streams one request to its end, and fills in its trace."""


@dataclass(frozen=True)
class Load:
    """Poisson arrivals at `rate` a second. With `concurrency`, an arrival waits, untimed, while so many are running."""

    rate: float = math.inf
    concurrency: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.rate:g}/s"] * (self.rate < math.inf) + [f"{self.concurrency} at a time"] * bool(
            self.concurrency
        )
        return ", ".join(parts) or "all at once"

    def offsets(self, count: int) -> list[float]:
        """The seconds from the first arrival to each. They are the same in every run."""
        rng = random.Random(1)
        return list(accumulate((rng.expovariate(self.rate) for _ in range(count - 1)), initial=0.0))[:count]


def run_load(send: Send, requests: Sequence[Request], load: Load, start: float | None = None) -> list[Trace]:
    """A trace for each request. The first arrives at the time `start`, or now."""

    async def one(request: Request, due: float, turns: asyncio.Semaphore) -> Trace:
        await asyncio.sleep(due - time.monotonic())
        waits = turns.locked()
        async with turns:
            trace = Trace(time.monotonic() if waits else due)
            await send(request, trace)
        return trace

    async def every() -> list[Trace]:
        first, turns = start or time.monotonic(), asyncio.Semaphore(load.concurrency or len(requests))
        due = (first + offset for offset in load.offsets(len(requests)))
        return await asyncio.gather(*(one(*each, turns) for each in zip(requests, due, strict=True)))

    return asyncio.run(every())
