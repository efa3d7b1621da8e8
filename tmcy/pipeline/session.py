"""A conversation that the pipeline carries on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tmcy.pipeline.response import Response


class Session:
    """The turns so far. Each new turn sends them all, and the prefix cache makes that cheap.

    Attributes:
        messages: The conversation in OpenAI's form. It may be edited between turns.
        history: (prompt, answer) for each turn.
        response: The latest turn's.
    """

    def __init__(self) -> None:
        self.messages: list[Any] = []
        self.history: list[tuple[Any, str]] = []
        self.response: Response | None = None
        self.cancellers: set[Callable[[], None]] = set()  # one for each of its answers that is running

    def abort(self) -> None:
        """Ends this session's running answers, with `finish_reason` "abort". Any thread may call it."""
        for cancel in list(self.cancellers):
            cancel()

    def close(self) -> None:
        """Aborts, and forgets the conversation."""
        self.abort()
        self.messages, self.history, self.response = [], [], None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        return "\n".join(f"USER:\n{prompt}\nASSISTANT:\n{answer}" for prompt, answer in self.history)
