"""/v1/completions."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.schema import prompts_in
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import LEAST_LOGPROB, Json, encode_json, ranked
from tmcy.serve.openai.choices import ChoicesExchange
from tmcy.serve.openai.schema import CompletionRequest
from tmcy.text.streaming import Detokenizer
from tmcy.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16


@dataclass
class _Cursor:
    """How far one choice's text has come, token by token, for `text_offset`."""

    detokenizer: Detokenizer
    offset: int = 0

    def advance(self, token: int) -> int:
        start = self.offset
        self.offset += len(self.detokenizer.push((token,)))
        return start


class CompletionExchange(ChoicesExchange):
    id_prefix = "cmpl-"
    body_object = chunk_object = "text_completion"
    request: CompletionRequest

    def __init__(self, request: CompletionRequest, service: Service) -> None:
        super().__init__(request, service)
        self._prompts = prompts_in(request.prompt)
        self.prompts = len(self._prompts)
        self._scores_echo = bool(request.echo) and request.logprobs is not None
        self.in_pieces &= not self._scores_echo  # those scores come last, and must be sent first
        self._is_plain = not request.echo and not request.return_token_ids and request.logprobs is None
        self._jobs: list[Job] = []
        self._cursors: dict[int, _Cursor] = {}

    def jobs(self) -> list[Job]:
        request = self.request
        if request.best_of not in (None, self.n):
            raise ValueError("best_of is not implemented; ask for n choices with logprobs, and rank them")
        scoring = {"prompt_logprobs": request.logprobs} if self._scores_echo and request.prompt_logprobs is None else {}
        defaults = self.service.defaults | {"max_new_tokens": DEFAULT_MAX_TOKENS}
        config = request.generation_config(defaults, logprobs=request.logprobs, **scoring)
        self._jobs = [self.service.text_job(prompt, config, request.add_special_tokens) for prompt in self._prompts]
        return self._jobs

    def choice(self, whole: Response) -> Json:
        place, text = self._place(whole), whole.text
        is_first = place not in self._cursors
        job, tokenizer = self._jobs[whole.index], self._tokenizer
        echoes = is_first and self.request.echo
        if is_first:
            self._cursors[place] = _Cursor(Detokenizer(job.spellings))
        cursor, scored, offsets = self._cursors[place], [], []
        if echoes:
            prompt = self._prompts[whole.index]
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, job.asked.skip_special_tokens)
            text, cursor.offset = echo + text, len(echo)
            if whole.logprobs is not None:
                scored = [*zip(job.input_ids, [None, *(whole.prompt_logprobs or ())], strict=False)]
                offsets = _offsets_in(echo, job.input_ids[: len(scored)], tokenizer)
        logprobs = None
        if whole.logprobs is not None:
            scored += zip(whole.token_ids, whole.logprobs, strict=True)
            logprobs = self._logprobs(scored) | {"text_offset": offsets + [*map(cursor.advance, whole.token_ids)]}
        choice = {"index": place, "text": text, "logprobs": logprobs, "finish_reason": whole.finish_reason}
        return choice | self.answer_extras(whole) | self.prompt_extras(job, whole, is_first)

    def events(self, piece: Response) -> str:
        if self._is_plain and piece.finish_reason is None:  # nearly every piece
            text = encode_json(piece.text)
            return self.chunk(f'{{"index":{self._place(piece)},"text":{text},"logprobs":null,"finish_reason":null}}')
        return self.chunk(encode_json(self.choice(piece)))

    def _place(self, response: Response) -> int:
        """Its index among the choices."""
        return response.index * self.n + response.choice

    def _logprobs(self, scored: list[tuple[int, dict[int, float] | None]]) -> Json:
        return {
            "tokens": [self.token_text(token) for token, _ in scored],
            "token_logprobs": [scores and max(scores[token], LEAST_LOGPROB) for token, scores in scored],
            "top_logprobs": [scores and self._by_text(scores) for _, scores in scored],
        }

    def _by_text(self, scores: dict[int, float]) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, value in ranked(scores):
            by_text.setdefault(self.token_text(token), value)  # of two ids that read alike, the likelier stays
        return by_text


def _offsets_in(text: str, ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Where each id starts in the text that it came from. What the text lacks has no width: a BOS, or a first space."""
    detokenizer, offsets, offset = Detokenizer(tokenizer.spellings), [], 0
    for token in ids:
        offsets.append(offset)
        piece = detokenizer.push((token,))
        if not text.startswith(piece, offset):
            piece = "" if piece in tokenizer.special_ids else piece.removeprefix(" ")
        offset += len(piece)
    return offsets
