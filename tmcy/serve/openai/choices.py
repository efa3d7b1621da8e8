"""What the two kinds of completion have in common: a reply that is a list of choices."""

from __future__ import annotations

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.exchange import GenerationExchange
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import DONE, Json, encode_json, encode_with_list, ranked
from tmcy.serve.openai.schema import ChoicesRequest


class ChoicesExchange(GenerationExchange):
    id_prefix: str
    body_object: str
    chunk_object: str
    request: ChoicesRequest

    def __init__(self, request: ChoicesRequest, service: Service) -> None:
        super().__init__(request, service)
        self.n = request.n or 1
        self._tokenizer = service.pipe.tokenizer
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": request.model}
        self._reports_usage = bool(request.stream_options and request.stream_options.include_usage)
        chunk = self._head | {"object": self.chunk_object}
        self._chunk_start = f'data: {encode_json(chunk)[:-1]},"choices":['  # written once, not once a token
        self._chunk_end = ',"usage":null}\n\n' if self._reports_usage else "}\n\n"

    @abstractmethod
    def choice(self, whole: Response) -> Json:
        """A whole answer, as an entry of `choices`."""

    def body(self, finished: Sequence[Response]) -> str:
        head = self._head | {"object": self.body_object, "usage": _usage(finished)} | self.body_extras(finished)
        return encode_with_list(head, "choices", map(self.choice, finished))

    def body_extras(self, finished: Sequence[Response]) -> Json:
        return {}

    def chunk(self, choice: str, extras: Json | None = None) -> str:
        """The event of one encoded choice. `extras` stand beside `choices`."""
        beside = f",{encode_json(extras)[1:-1]}" if extras else ""
        return f"{self._chunk_start}{choice}]{beside}{self._chunk_end}"

    def last_events(self, finished: Sequence[Response]) -> str:
        usage = f'{self._chunk_start}],"usage":{encode_json(_usage(finished))}}}\n\n' if self._reports_usage else ""
        return usage + DONE

    def answer_extras(self, piece: Response) -> Json:
        """A choice's fields beyond OpenAI's."""
        extras: Json = {"token_ids": piece.token_ids} if self.request.return_token_ids else {}
        return extras | {"weight_version": piece.weight_version} if piece.finish_reason else extras

    def prompt_extras(self, job: Job, piece: Response, is_first: bool) -> Json:
        """What vLLM reports of a prompt: its ids with an answer's first piece, and its logprobs with the last."""
        extras: Json = {"prompt_token_ids": job.input_ids} if is_first and self.request.return_token_ids else {}
        if self.request.prompt_logprobs is not None and piece.prompt_logprobs is not None:
            extras["prompt_logprobs"] = [None, *map(self._ranked_by_id, piece.prompt_logprobs)]
        return extras

    def token_text(self, token: int) -> str:
        """A token's text or, for part of a character, its bytes in OpenAI's notation."""
        if self.request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        spelling = self._tokenizer.spellings[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _ranked_by_id(self, scores: dict[int, float]) -> Json:
        is_ranked = bool(self.request.prompt_logprobs)  # with no alternatives, nothing is known of a rank
        return {
            str(token): {"logprob": value, "rank": rank if is_ranked else None, "decoded_token": self.token_text(token)}
            for rank, (token, value) in enumerate(ranked(scores), 1)
        }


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
