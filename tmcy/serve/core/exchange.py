"""What a protocol implements: from its request to the engine's work, and from the responses to its reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.admission import Work
from tmcy.serve.core.errors import ApiError, error_body
from tmcy.serve.core.schema import EngineBody
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import DONE, data_event


class Exchange(ABC):
    """One request and its reply. A reply is either a `body`, or `events` for each piece and then `last_events`.

    Attributes:
        adapter_name: The adapter that the request's `model` names, if it names one.
        prompts: How many prompts the request holds.
        n: How many answers each prompt gets.
        streams: Whether the reply is events.
        in_pieces: Whether responses are wanted as they grow.
    """

    def __init__(self, request: EngineBody, service: Service) -> None:
        self.request = request
        self.service = service
        self.adapter_name = service.resolve_model(request.model)
        self.prompts = self.n = 1
        self.streams = self.in_pieces = request.streams

    @abstractmethod
    def work(self) -> Work:
        """It is called once, first. Raises ValueError for a request that cannot be served."""

    @abstractmethod
    def body(self, finished: Sequence[Response]) -> str:
        """The JSON of the whole answers, which are in the order of their prompts."""

    def events(self, piece: Response) -> str:
        """The events that carry a piece of an answer, if any. This runs once a token, so it must be quick."""
        return f"data: {self.body([piece])}\n\n"

    def last_events(self, finished: Sequence[Response]) -> str:
        """The end of a stream. `finished` has each answer's last piece."""
        return DONE

    def error_events(self, error: ApiError) -> str:
        """The end of a stream that has failed."""
        return data_event(error_body(error)) + DONE


class GenerationExchange(Exchange):
    """An exchange whose work is the pipeline's jobs."""

    @abstractmethod
    def jobs(self) -> list[Job]:
        """A job for each prompt."""

    def work(self) -> Work:
        jobs = self.jobs()
        for index, job in enumerate(jobs):
            job.index, job.adapter_name = index, self.adapter_name
            job.keeps_stop_ids = True  # OpenAI counts the stop token, and trainers and harnesses need its logprob
        return self.service.pipe.batch((each for job in jobs for each in job.choices()), self.in_pieces)
