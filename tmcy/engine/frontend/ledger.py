"""A request's state, shared by the engine and the caller."""

from __future__ import annotations

import asyncio
import threading
from typing import NamedTuple

from tmcy.core.status import Status
from tmcy.models.keys import Taps
from tmcy.runtime.progress import Ending, Progress

ENDINGS: dict[int, tuple[Status, str | None]] = {
    Ending.RUNNING: (Status.OK, None),
    Ending.STOP: (Status.FINISH, "stop"),
    Ending.LENGTH: (Status.FINISH, "length"),
    Ending.CANCELLED: (Status.CANCEL, "abort"),
}


class State(NamedTuple):
    """`seq_len` counts the history, the input and the generated tokens. It is 0 for a request that never ran."""

    status: Status
    seq_len: int


class Ledger:
    """What the engine's side knows of a request besides its `Progress`, and how it wakes the readers."""

    def __init__(self, ticket: int) -> None:
        self.progress = Progress(ticket)
        self.prompt_length = 0
        self.wants_logprobs = False
        self.taps: Taps | None = None
        self.weight_version: int | None = None
        self.failure: tuple[Status, str] | None = None  # set before the ending FAILED
        self.changed = threading.Condition()
        self.futures: list[asyncio.Future[None]] = []

    @property
    def status(self) -> Status:
        ending = self.progress.ending
        if ending == Ending.FAILED and self.failure:
            return self.failure[0]
        return ENDINGS[ending][0] if ending in ENDINGS else Status.FAIL

    @property
    def state(self) -> State:
        status = self.status
        ran = self.progress.metrics.scheduled_time and status in (Status.OK, Status.FINISH, Status.CANCEL)
        return State(status, self.prompt_length + self.progress.generated if ran else 0)

    def fail(self, message: str) -> None:
        """Have the step loop end the request with an error."""
        self.failure = self.failure or (Status.FAIL, message)
        self.progress.interrupt(Ending.FAILED)

    def wake(self) -> list[asyncio.Future[None]]:
        """Wake the blocked threads, and hand over the futures that coroutines wait on."""
        with self.changed:
            self.changed.notify_all()
            futures, self.futures = self.futures, []
        return futures


class Mailbox:
    """Holds a request's latest state. A newer one replaces one that has not been consumed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.consumed: State | None = None

    def consume(self) -> State | None:
        """(status, seq_len), or None if nothing has changed since the last call."""
        with self._ledger.changed:
            state = self._ledger.state
            if state == self.consumed or (state.status is Status.OK and not self._ledger.progress.generated):
                return None
            self.consumed = state
            return state
