"""The one collective from which the others are made: every rank gives a value and gets them all.

The ranks of one process meet under a lock. If the group has ranks on other nodes, the last thread
to arrive trades this node's values for theirs, and then lets the others go.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary


class CommError(RuntimeError):
    """A rank has failed or fallen silent, and the group is of no more use."""


class Link(Protocol):
    """The way to the other nodes. Any thread may use it."""

    def exchange(self, tag: int, peers: Sequence[int], value: Any, wait: Callable[[list[int]], None]) -> list[Any]:
        """Sends `value` to each peer and returns theirs. It keeps calling `wait` with those that are not done."""

    def announce(self, reason: str) -> None:
        """Tells every other node of a failure, without waiting."""

    def announcement(self) -> str | None:
        """What another node has announced, if anything."""

    def give_up(self) -> None:
        """A node has fallen silent, so this process must not wait for it at exit."""


class Process:
    """This process's part of a world. All the groups of a world share it, and so fail together."""

    def __init__(self, index: int = 0, count: int = 1, link: Link | None = None, timeout: float = math.inf) -> None:
        self.index = index
        self.link = link
        self.timeout = timeout
        self.failure: str | None = None
        self._tags = itertools.count(2 * count + index, count)
        self._meetings: WeakValueDictionary[int, Meeting] = WeakValueDictionary()
        self._lock = threading.RLock()

    def fresh_tag(self) -> int:
        """A number for a new group. No other node gives the same, and 0 and 1 are kept for `open_world`."""
        return next(self._tags)

    def meeting(self, tag: int, nodes: Sequence[int]) -> Meeting:
        with self._lock:
            return self._meetings.setdefault(tag, Meeting(self, tag, nodes))

    def fail(self, reason: str, *, announce: bool = True) -> CommError:
        """The first reason given is the one that everybody gets. Returns it, to be raised."""
        with self._lock:
            is_first = self.failure is None
            self.failure = self.failure or reason or "a rank aborted"
            meetings = list(self._meetings.values())
        if is_first:
            if announce and self.link is not None:
                self.link.announce(self.failure)
            for meeting in meetings:
                meeting.wake()
        return CommError(self.failure)

    def check(self) -> None:
        if self.failure is not None:
            raise CommError(self.failure)
        if self.link is not None and (reason := self.link.announcement()) is not None:
            raise self.fail(reason, announce=False)


@dataclass
class _Round:
    values: dict[int, Any] = field(default_factory=dict)
    started: bool = False  # all the local ranks have come
    finished: bool = False


class Meeting:
    """What the local ranks of one group share. `nodes` has the node of each of the group's ranks."""

    def __init__(self, node: Process, tag: int, nodes: Sequence[int]) -> None:
        self.node = node
        self.nodes = list(nodes)
        self._tag = tag
        self._local = {rank for rank, home in enumerate(nodes) if home == node.index}
        self._peers = sorted(set(nodes) - {node.index})
        self._changed = threading.Condition()
        self._round = _Round()
        self._gone: set[int] = set()

    def gather(self, rank: int, value: Any, timeout: float | None) -> list[Any]:
        self.node.check()
        seconds = self.node.timeout if timeout is None else timeout
        try:
            with self._changed:
                if rank in self._gone:
                    raise CommError(f"rank {rank} used a group that it has closed")
                current = self._round
                current.values[rank] = value
                is_last = current.started = len(current.values) == len(self._local)
                if is_last:
                    self._round = _Round()  # a quick rank may be back before a slow one has read this round
                else:
                    self._await(current, seconds)
            if is_last:
                self._trade(current, seconds)
                current.finished = True
                self.wake()
        except BaseException as error:  # Ctrl-C too: the ranks would be out of step
            failure = self.node.fail(str(error) if isinstance(error, CommError) else f"rank {rank} raised {error!r}")
            if isinstance(error, Exception):
                raise failure from (None if isinstance(error, CommError) else error)
            raise
        return [current.values[member] for member in range(len(self.nodes))]

    def leave(self, rank: int) -> None:
        with self._changed:
            self._gone.add(rank)
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _await(self, current: _Round, seconds: float) -> None:
        def is_settled() -> bool:
            return current.started or self.node.failure is not None or bool(self._gone)

        self._changed.wait_for(is_settled, None if seconds > threading.TIMEOUT_MAX else seconds)
        if not current.started and self.node.failure is None:
            absent = sorted(self._gone or self._local - current.values.keys())[0]
            why = "has left the group" if self._gone else f"did not answer within {seconds:g} s"
            raise CommError(f"rank {absent} {why}")
        self._changed.wait_for(lambda: current.finished or self.node.failure is not None)  # the trade has its own limit
        if not current.finished:
            raise CommError(self.node.failure)

    def _trade(self, current: _Round, seconds: float) -> None:
        link, start = self.node.link, time.monotonic()
        if link is None or not self._peers:
            return

        def wait(silent: list[int]) -> None:
            self.node.check()
            waited = time.monotonic() - start
            if waited > seconds:
                link.give_up()
                raise CommError(f"node {silent[0]} did not answer within {seconds:g} s")
            # A step's exchange takes microseconds and an idle wait hours, so the pause grows with the wait.
            time.sleep(0 if waited < 0.001 else min(waited / 32, 0.002))

        for theirs in link.exchange(self._tag, self._peers, dict(current.values), wait):
            current.values.update(theirs)
