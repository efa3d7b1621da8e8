"""Sums and gathers over the ranks that share a model."""

from __future__ import annotations

from typing import Any, Protocol

from tmcy.backend.layouts import Array


class Group(Protocol):
    """What a backend needs of a `HostComm`."""

    @property
    def rank(self) -> int: ...

    @property
    def n_ranks(self) -> int: ...

    def all_gather(self, value: Any) -> list[Any]: ...


class Collectives(Protocol):
    """Ops like any other: queued in order, and fit for a graph. All ranks queue the same ones in the same order.

    Arrays are contiguous and two-dimensional. Every rank gets the same bits.
    """

    def all_reduce(self, x: Array) -> None:
        """x = the sum of every rank's x."""

    def all_gather(self, x: Array, *, out: Array) -> None:
        """Rank r's float32 x, of width w, goes to out[:, r w : (r + 1) w]."""

    def abort(self) -> None:
        """From any thread: make queued and later collectives end without their peers. Their results are void."""

    def close(self) -> None:
        """Free the communicator, after the graphs that use it."""
