"""A group of ranks, as the host sees it."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, Literal

import numpy as np

from tmcy.comm.meeting import CommError, Meeting, Process
from tmcy.core import checks

__all__ = ["CommError", "HostComm"]


class HostComm:
    """One rank's end of a group. `HostComm()` is a group of one; `tmcy.comm.world.open_world` makes larger ones.

    Every rank makes the same calls in the same order, each from one thread at a time. Values are None,
    numbers, strings, bytes, NumPy arrays, `RequestSpec`s, and tuples, lists and dicts of those. Ranks in one
    process get the very same objects, so nobody may change them afterwards.

    A rank that keeps the others waiting beyond the timeout fails them all: from then on every call in
    this group, its parent and its children raises CommError. `timeout` replaces the world's for one call.
    """

    def __init__(self, meeting: Meeting | None = None, rank: int = 0) -> None:
        self._meeting = meeting or Process().meeting(0, nodes=[0])
        self.rank = rank
        self.n_ranks = len(self._meeting.nodes)

    @property
    def is_same_process(self) -> bool:
        return len(set(self._meeting.nodes)) == 1

    def barrier(self, timeout: float | None = None) -> None:
        self._gather("barrier", None, timeout)

    def all_gather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's value, by rank."""
        return self._gather("all_gather", value, timeout)

    def broadcast(self, value: Any, root: int = 0, timeout: float | None = None) -> Any:
        """The root's value. The others' are not looked at."""
        root = checks.integer("root", root, 0, self.n_ranks - 1)
        return self._gather(f"broadcast from {root}", value if self.rank == root else None, timeout)[root]

    def all_reduce(self, value: Any, op: Literal["sum", "min", "max"] = "sum", timeout: float | None = None) -> Any:
        """Of numbers, or element by element of arrays. It goes in rank order, so every rank gets the same bits."""
        checks.choice("op", op, ("sum", "min", "max"))
        low, high = (np.minimum, np.maximum) if isinstance(value, np.ndarray) else (min, max)
        combine: Any = {"sum": operator.add, "min": low, "max": high}[op]
        return reduce(combine, self._gather(f"all_reduce by {op}", value, timeout))

    def split(self, color: int, key: int = 0) -> HostComm:
        """The group of the ranks that give the same `color`, ordered by `key` and then by their rank here."""
        node = self._meeting.node
        offers = self._gather("split", (color, key, node.fresh_tag()), None)
        members = sorted((rank for rank, offer in enumerate(offers) if offer[0] == color), key=lambda r: offers[r][1])
        meeting = node.meeting(tag=offers[members[0]][2], nodes=[self._meeting.nodes[rank] for rank in members])
        return HostComm(meeting, members.index(self.rank))

    def abort(self, reason: str) -> None:
        """Fails every rank's current and later calls with `reason`. Any thread may call it, and it never waits."""
        self._meeting.node.fail(reason)

    def check(self) -> None:
        """Raises CommError if any rank has failed the group. Any thread may call it, and it never waits."""
        self._meeting.node.check()

    def close(self) -> None:
        """Leaves this group. A rank of the same process that then waits for this one fails at once."""
        self._meeting.leave(self.rank)

    def _gather(self, call: str, value: Any, timeout: float | None) -> list[Any]:
        entries = self._meeting.gather(self.rank, (call, value), timeout)
        for rank, (theirs, _) in enumerate(entries):
            if theirs != entries[0][0]:
                raise self._meeting.node.fail(f"rank 0 called {entries[0][0]} while rank {rank} called {theirs}")
        return [value for _, value in entries]
