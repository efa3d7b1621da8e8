"""A request's place in a conversation."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.core import checks


@dataclass
class SessionParam:
    """Makes a request one turn of a session, whose tokens the engine remembers.

    Attributes:
        id: The caller's name for the session.
        step: How many tokens of the history to keep. Negative, or more than there are, keeps all.
        start: Begin with no history, replacing an idle session of that id.
        end: Forget the session when this turn finishes or is cancelled.
    """

    id: int
    step: int = -1
    start: bool = True
    end: bool = True

    def __post_init__(self) -> None:
        self.id = checks.integer("a session's id", self.id, -(2**63), 2**64 - 1)
        self.step = checks.integer("step", self.step, -(2**63), 2**63 - 1)
        self.start = checks.flag("start", self.start)
        self.end = checks.flag("end", self.end)
