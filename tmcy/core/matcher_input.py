"""What a step gives a grammar's matcher."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class MatcherInput(NamedTuple):
    """The matcher moves past `tokens`. It gives a mask there and one after each of `drafts`, which do not move it."""

    tokens: Sequence[int]
    drafts: Sequence[int] = ()

    @staticmethod
    def of(given: int | MatcherInput) -> MatcherInput:
        """A number is one token, or if negative, none."""
        return given if isinstance(given, MatcherInput) else MatcherInput([int(given)] if given >= 0 else [])
