"""A group of ranks, as the host sees it."""

from __future__ import annotations


class HostComm:
    """The group of one rank, which is the only kind so far."""

    rank = 0
    n_ranks = 1
