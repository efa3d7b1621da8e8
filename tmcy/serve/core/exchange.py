"""What a protocol implements: from its request to jobs, and from their responses to its reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.errors import ApiError, error_body
from tmcy.serve.core.schema import GenerationBody
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import DONE, data_event


class Exchange(ABC):
    """One request and its reply. A reply is either a `body`, or `events` for each piece and then `last_events`.

    Attributes:
        prompts: How many prompts the request holds.
        n: How many answers each prompt gets.
        in_pieces: Whether responses are wanted as they grow.
    """

    def __init__(self, request: GenerationBody, service: Service) -> None:
        self.request = request
        self.service = service
        self.prompts = self.n = 1
        self.in_pieces = bool(request.stream)

    @abstractmethod
    def jobs(self) -> list[Job]:
        """A job for each prompt. It is called once, first. Raises ValueError for a request that cannot be served."""

    @abstractmethod
    def body(self, finished: Sequence[Response]) -> str:
        """The JSON of the whole answers."""

    def events(self, piece: Response) -> str:
        """The events that carry a piece of an answer, if any. This runs once a token, so it must be quick."""
        return f"data: {self.body([piece])}\n\n"

    def last_events(self, finished: Sequence[Response]) -> str:
        """The end of a stream. `finished` has each answer's last piece."""
        return DONE

    def error_events(self, error: ApiError) -> str:
        """The end of a stream that has failed."""
        return data_event(error_body(error)) + DONE
