"""How a caller hears of its request."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tmcy.core.request import RequestState
from tmcy.core.status import Status


class State(NamedTuple):
    """`seq_len` counts the history, the input and the generated tokens. It is 0 for a request that never ran."""

    status: Status
    seq_len: int


class Mailbox:
    """Holds a request's latest state, and wakes its readers. A newer state replaces one that has not been consumed."""

    def __init__(self, request: RequestState) -> None:
        self._request = request
        self.consumed: State | None = None
        self.changed = threading.Condition()
        self.futures: list[asyncio.Future[None]] = []

    def peek(self) -> State:
        status = self._request.status  # first, so that a final status comes with the final length
        return State(status, self._request.seq_len)

    def consume(self) -> State | None:
        """(status, seq_len), or None if nothing has changed since the last call."""
        with self.changed:
            state = self.peek()
            if state == self.consumed or (state.status is Status.OK and not self._request.progress.generated):
                return None
            self.consumed = state
            return state

    def wake(self) -> list[asyncio.Future[None]]:
        """Wake the blocked threads, and hand over the futures that coroutines wait on."""
        with self.changed:
            self.changed.notify_all()
            futures, self.futures = self.futures, []
        return futures


@dataclass(eq=False)
class Submission:
    """The Gateway's record of a request, which it keeps until the request has ended.

    Attributes:
        owner: keeps the engine from being collected in the meantime.
        announced: the state at the last call of `callback`.
    """

    request: RequestState
    mailbox: Mailbox
    owner: object
    callback: Callable[[], object] | None = None
    streaming: bool = False
    replica: int = 0
    priority: int = 0
    session_id: int | None = None
    adapter: int = 0
    announced: State | None = None

    @property
    def ticket(self) -> int:
        return self.request.progress.ticket
