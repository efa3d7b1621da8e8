"""What the two kinds of completion have in common: from a request to jobs, and from responses to JSON."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tmcy.pipeline import Pipeline, Response
from tmcy.pipeline.job import Job
from tmcy.serve.errors import encode_json
from tmcy.serve.protocol import GenerationRequest

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0
"""JSON has no -inf. This is what OpenAI sends."""


class Exchange(ABC):
    """One request and its reply.

    Attributes:
        prompts: How many prompts the request holds.
        in_pieces: Whether responses are wanted as they grow.
    """

    id_prefix: str
    body_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, pipe: Pipeline, defaults: Mapping[str, Any]) -> None:
        self.request = request
        self.pipe = pipe
        self.defaults = defaults
        self.prompts = 1
        self.n = request.n or 1
        self.in_pieces = bool(request.stream)
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": request.model}
        self._reports_usage = bool(request.stream_options and request.stream_options.include_usage)
        chunk = self._head | {"object": self.chunk_object}
        self._chunk_start = f'data: {encode_json(chunk)[:-1]},"choices":['  # written once, not once a token
        self._chunk_end = '],"usage":null}\n\n' if self._reports_usage else "]}\n\n"

    @abstractmethod
    def prompt_jobs(self) -> list[Job]:
        """A job for each prompt. Raises ValueError for a request that cannot be served."""

    @abstractmethod
    def choice(self, whole: Response) -> Json:
        """A whole answer, as an entry of `choices`."""

    @abstractmethod
    def chunk_choices(self, piece: Response) -> list[Json]:
        """A piece of an answer, as the `choices` entries of the chunks that carry it."""

    def jobs(self) -> list[Job]:
        jobs = self.prompt_jobs()
        for index, job in enumerate(jobs):
            # OpenAI counts the stop token, and evaluation harnesses rely on its logprob being there.
            job.index, job.keeps_stop_ids = index, True
        return [each for job in jobs for each in job.choices()]

    def body(self, finished: Sequence[Response]) -> str:
        choices = [self.choice(whole) for whole in sorted(finished, key=self.place)]
        return encode_json(self._head | {"object": self.body_object, "choices": choices, "usage": _usage(finished)})

    def events(self, piece: Response) -> str:
        return "".join([self._chunk_start + encode_json(each) + self._chunk_end for each in self.chunk_choices(piece)])

    def last_events(self, finished: Sequence[Response]) -> str:
        usage = f'{self._chunk_start}],"usage":{encode_json(_usage(finished))}}}\n\n' if self._reports_usage else ""
        return usage + "data: [DONE]\n\n"

    def place(self, response: Response) -> int:
        """Its index among the choices."""
        return response.index * self.n + response.choice

    def token_text(self, token: int) -> str:
        """A token's text or, for part of a character, its bytes in OpenAI's notation."""
        spelling = self.pipe.tokenizer.spellings[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def ranked(logprobs: Mapping[int, float]) -> list[tuple[int, float]]:
    """(id, logprob), the likeliest first."""
    entries = ((token, max(value, LEAST_LOGPROB)) for token, value in logprobs.items())
    return sorted(entries, key=lambda entry: -entry[1])


def _usage(finished: Sequence[Response]) -> Json:
    firsts = [response for response in finished if response.choice == 0]  # a prompt counts once, whatever n is
    prompt = sum(response.input_token_len for response in firsts)
    completion = sum(response.generate_token_len for response in finished)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(response.cached_tokens for response in firsts)},
    }
