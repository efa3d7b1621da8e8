"""/v1/completions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tmcy.pipeline import Pipeline, Response
from tmcy.pipeline.job import Job
from tmcy.pipeline.prompts import is_one_prompt
from tmcy.serve.exchange import LEAST_LOGPROB, Exchange, Json, ranked
from tmcy.serve.protocol import CompletionRequest
from tmcy.text.streaming import Detokenizer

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


class CompletionExchange(Exchange):
    id_prefix = "cmpl-"
    body_object = chunk_object = "text_completion"
    request: CompletionRequest

    def __init__(self, request: CompletionRequest, pipe: Pipeline, defaults: Mapping[str, Any]) -> None:
        super().__init__(request, pipe, {**defaults, "max_new_tokens": DEFAULT_MAX_TOKENS})
        one = is_one_prompt(request.prompt) or not request.prompt
        self._prompts: Sequence[Any] = [request.prompt] if one else request.prompt
        self.prompts = len(self._prompts)
        self._scores_prompt = bool(request.echo) and request.logprobs is not None
        self.in_pieces &= not self._scores_prompt  # those scores come last, and must be sent first
        self._jobs: list[Job] = []
        self._cursors: dict[int, _Cursor] = {}

    def prompt_jobs(self) -> list[Job]:
        request = self.request
        if request.best_of not in (None, self.n):
            raise ValueError("best_of is not implemented; ask for n choices with logprobs, and rank them")
        config = request.generation_config(
            self.defaults, logprobs=request.logprobs, prompt_logprobs=request.logprobs if self._scores_prompt else None
        )
        self._jobs = [self.pipe.job_maker.make(prompt, config, templated=False) for prompt in self._prompts]
        return self._jobs

    def choice(self, whole: Response) -> Json:
        place, text = self.place(whole), whole.text
        is_first = place not in self._cursors
        job, tokenizer = self._jobs[whole.index], self.pipe.tokenizer
        echoes = is_first and self.request.echo
        if is_first:
            spellings = tokenizer.plain_spellings if job.asked.skip_special_tokens else tokenizer.spellings
            self._cursors[place] = _Cursor(Detokenizer(spellings, bool(echoes) and tokenizer.prefixes_space))
        if echoes:
            prompt = self._prompts[whole.index]
            text = (
                prompt if isinstance(prompt, str) else tokenizer.decode(prompt, job.asked.skip_special_tokens)
            ) + text
        logprobs = None
        if whole.logprobs is not None:
            scored: list[tuple[int, dict[int, float] | None]] = [*zip(whole.token_ids, whole.logprobs, strict=True)]
            if echoes:
                scored[:0] = zip(job.input_ids, [None, *(whole.prompt_logprobs or ())], strict=False)
            logprobs = self._logprobs(scored, self._cursors[place])
        return {"index": place, "text": text, "logprobs": logprobs, "finish_reason": whole.finish_reason}

    def chunk_choices(self, piece: Response) -> list[Json]:
        return [self.choice(piece)]

    def _logprobs(self, scored: list[tuple[int, dict[int, float] | None]], cursor: _Cursor) -> Json:
        return {
            "tokens": [self.token_text(token) for token, _ in scored],
            "token_logprobs": [scores and max(scores[token], LEAST_LOGPROB) for token, scores in scored],
            "top_logprobs": [scores and self._by_text(scores) for _, scores in scored],
            "text_offset": [cursor.advance(token) for token, _ in scored],
        }

    def _by_text(self, scores: dict[int, float]) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, value in ranked(scores):
            by_text.setdefault(self.token_text(token), value)  # of two ids that read alike, the likelier stays
        return by_text
