"""Keeps the ranks that share a model making the same steps.

Every rank runs the whole step loop: scheduler, block pool and sampling. All of it is deterministic, so
the ranks need to agree only on what comes from outside. The leading rank sends that, once a turn.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tmcy.comm.host_comm import CommError
from tmcy.engine.worker.executor import RankGroups
from tmcy.engine.worker.limits import SLOW


class Lockstep:
    """The leader's messages, and a watchdog on them.

    A rank that waits on the host gives up by its communicator's timeout. One that waits for its device,
    inside a collective whose peer has died, cannot. So a thread watches that messages keep coming.

    Args:
        on_silence: called when a tick has passed with no message, so that an idle leader can send one.
        on_failure: called once, on that thread, when the group has failed or been silent too long.
    """

    def __init__(
        self, groups: RankGroups, timeout: float, *, on_silence: Callable[[], object], on_failure: Callable[[], None]
    ) -> None:
        self._group, self._watchers, self._timeout = groups.control, groups.watch, timeout
        self._on_silence, self._on_failure = on_silence, on_failure
        self._heard, self._limit = time.monotonic(), timeout
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tmcy-watchdog", daemon=True)
        self._thread.start()

    def send(self, *message: Any) -> None:
        """On the leader. Returns when every rank has come for it."""
        self._exchange(message)

    def receive(self) -> tuple:
        return self._exchange(None)

    def call(self, arguments: Any, work: Callable[[Any], Any]) -> list[Any]:
        """Do slow work with the leader's arguments on every rank, and return each one's result."""
        with self._patience() as timeout:
            return self._group.all_gather(work(self._group.broadcast(arguments, timeout=timeout)), timeout=timeout)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _exchange(self, message: tuple | None) -> tuple:
        message = self._group.broadcast(message)
        self._heard = time.monotonic()
        assert message is not None
        return message

    @contextmanager
    def _patience(self) -> Iterator[float]:
        self._limit = SLOW * self._timeout
        yield self._limit
        self._heard = time.monotonic()
        self._limit = self._timeout

    def _watch(self) -> None:
        tick = min(1.0, self._timeout / 4)
        while not self._closed.wait(tick):
            limit = self._limit
            silence = time.monotonic() - self._heard
            if silence > limit + tick:  # a tick later than the communicator, which can name the absent rank
                with suppress(CommError):  # a roll call: a node that is gone is named, and not awaited at exit
                    self._watchers.barrier(2 * tick)
                self._group.abort(f"rank {self._group.rank} has not finished a step for {limit:g} s (rank_timeout)")
            try:
                self._group.check()
            except CommError:
                self._on_failure()
                return
            if silence > tick / 2:
                self._on_silence()
