"""How a request stands."""

from __future__ import annotations

from enum import IntEnum


class Status(IntEnum):
    """TurboMind's codes. All but OK are final."""

    OK = 0  # in progress
    INVALID = 1  # bad input, or an unknown session
    CONFLICT = 2  # the session is running
    BUSY = 3  # the waiting queue is full
    INACTIVE = 4  # the engine is asleep, closed or without weights
    FAIL = 5  # the computation failed
    TOO_LONG = 6  # the input does not fit the context
    FINISH = 7  # a stop token, or the length limit
    CANCEL = 8
    NO_QUEUE = 10  # it was submitted on a dummy node
    OUT_OF_MEMORY = 11  # no room for the request's own tensors

    def __str__(self) -> str:
        return self.name


class Refusal(Exception):
    """Why a request cannot be served. It becomes the request's status and error, and is never raised to a user."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
