"""One job while it runs: reads the engine's ids, and gives text."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

from tmcy.core.status import Status
from tmcy.engine.frontend.output import RequestOutput
from tmcy.pipeline.job import Job
from tmcy.pipeline.response import Response, Times
from tmcy.text.parsing import AnswerParser, Content, Message, Reasoning
from tmcy.text.streaming import Detokenizer, StopPhrases, StopStrings
from tmcy.text.tokenizer import Tokenizer
from tmcy.turbomind import TurboMind

ERROR_CODES = {
    Status.INVALID: "invalid_request",
    Status.TOO_LONG: "context_length_exceeded",
    Status.BUSY: "engine_unavailable",
    Status.INACTIVE: "engine_unavailable",
    Status.NO_QUEUE: "engine_unavailable",
    Status.OUT_OF_MEMORY: "out_of_memory",
}
"""Any other failure is an "internal_error"."""


class Answer:
    """The engine's threads only announce that there is news. All text work happens in `read`, on its caller's."""

    def __init__(self, job: Job, engine: TurboMind, tokenizer: Tokenizer, stream: bool) -> None:
        self._job = job
        self._stream = stream
        self._request = engine.create_request()
        self._output: RequestOutput | None = None
        self._phrases = StopPhrases(job.stop_phrases)
        self._detokenizer = Detokenizer(job.spellings, job.drops_first_space)
        self._strings = _stop_strings(job, tokenizer) if job.stop_strings else None
        self._parser = job.plan.parser() if job.plan and job.parses else None
        self._message = Message()  # gathers the calls
        self._taken = 0  # ids read from the engine
        self._given = 0  # ids passed on
        self._whole = Response("", 0, 0)  # gathers the pieces when they are not wanted one by one

    def start(self, notify: Callable[[Answer], None]) -> None:
        """Submits the job. From then on `notify` is called, on any thread, when `read` may have something."""
        job = self._job
        if job.session is not None:
            job.session.cancellers.add(self.cancel)
        streams = self._stream or self._strings is not None
        self._output = self._request.forward(
            job.input_ids,
            job.config,
            stream_output=streams,
            callback=partial(notify, self),
            adapter_name=job.adapter_name,
        )
        notify(self)  # the callback may have come before there was an output to read

    def cancel(self) -> None:
        self._request.cancel()
        self._leave_session()

    @property
    def is_slow_to_read(self) -> bool:
        """Whether `read` would build the logprobs of a whole prompt or a whole answer."""
        asked, output = self._job.config, self._output
        scores_in_bulk = asked.prompt_alternatives is not None or (asked.logprobs is not None and not self._stream)
        return scores_in_bulk and output is not None and output.done

    def read(self) -> Response | None:
        """What is new, if anything. Without streaming, nothing until the whole answer."""
        output = self._output
        if output is None:
            return None
        done = output.done  # before the ids: an answer that is done has them all
        ids, text = self._advance(output, done)
        if not (ids or text or done):
            return None
        job, start = self._job, self._given
        self._given += len(ids)
        piece = Response(text, self._given, len(job.input_ids), None, ids, None, job.index, job.choice)
        if job.asked.logprobs is not None:
            piece.logprobs = output.logprobs_from(start)[: len(ids)]
        if self._parser is not None:
            self._parse(piece, self._parser, done)
        if done:
            self._conclude(piece, output)
        if self._stream:
            return piece
        self._whole.extend(piece)
        return self._whole if done else None

    def _advance(self, output: RequestOutput, done: bool) -> tuple[list[int], str]:
        """The ids and the text that have become certain."""
        strings = self._strings
        if strings is not None and strings.matched is not None:
            return [], ""  # the engine ran on a little before it saw the cancellation
        fresh = output.tokens(self._taken)
        self._taken += len(fresh)
        ids = self._phrases.push(fresh)
        stop_ids: list[int] = []
        if done:
            rest, stop_ids = self._phrases.finish(stopped=output.finish_reason == "stop")
            ids += rest
            if self._job.asked.include_stop_str_in_output:
                ids, stop_ids = ids + stop_ids, []
        if strings is None:
            text = self._detokenizer.push(ids)
        else:
            ids, text = self._up_to_stop_string(ids, strings)
            if strings.matched is not None:
                self._request.cancel()
                return ids, text
            if done:
                text += strings.finish()
        return (ids + stop_ids if self._job.keeps_stop_ids else ids), text

    def _up_to_stop_string(self, ids: list[int], strings: StopStrings) -> tuple[list[int], str]:
        """Goes token by token, so that the answer ends on the same one however many arrive together."""
        asked, text = self._job.asked, ""
        for count, token in enumerate(ids, 1):
            new = self._detokenizer.push((token,))
            text += new if self._given + count <= (asked.min_new_tokens or 0) else strings.push(new, token)
            if strings.matched is not None:
                return ids[:count], text + strings.matched_text if asked.include_stop_str_in_output else text
        return ids, text

    def _parse(self, piece: Response, parser: AnswerParser, done: bool) -> None:
        deltas = parser.push(piece.text) + (parser.finish() if done else [])
        piece.content = "".join(delta.text for delta in deltas if isinstance(delta, Content))
        piece.reasoning_content = "".join(delta.text for delta in deltas if isinstance(delta, Reasoning)) or None
        for delta in deltas:
            self._message.add(delta)
        if done:
            piece.tool_calls = self._message.tool_calls

    def _conclude(self, last: Response, output: RequestOutput) -> None:
        job = self._job
        self._output = None
        self._leave_session()
        matched = self._strings is not None and self._strings.matched is not None
        last.finish_reason = "stop" if matched else output.finish_reason
        if last.finish_reason == "error":
            last.error_code, last.error_message = ERROR_CODES.get(output.status, "internal_error"), output.error
            return
        times = output.metrics
        last.cached_tokens, last.weight_version = times.cached_tokens, output.weight_version
        last.metrics = Times(times.enqueue_time, times.scheduled_time, times.first_token_time, times.finish_time)
        last.stop_string = None if self._strings is None else self._strings.matched
        surplus = len(output.token_ids) - self._given if matched else 0
        for name in ("logits", "last_hidden_state"):
            if (rows := output.tensors.get(name)) is not None:
                setattr(last, name, rows[: len(rows) - surplus])
        if (states := output.tensors.get("hidden_states")) is not None:
            last.hidden_states = states[:, : states.shape[1] - surplus]
        start = job.asked.logprob_start_len
        if job.asked.prompt_alternatives is not None:
            last.prompt_logprobs = output.prompt_logprobs
        if start >= 0 and job.asked.logprobs is not None and job.asked.max_new_tokens == 0:  # where LMDeploy has them
            last.logprobs = last.prompt_logprobs
        if job.asked.return_ppl and last.finish_reason != "abort":
            scores = zip(output.prompt_logprobs or (), job.input_ids[max(0, start) + 1 :], strict=True)
            last.ppl = -statistics.fmean(score[token] for score, token in scores)

    def _leave_session(self) -> None:
        if self._job.session is not None:
            self._job.session.cancellers.discard(self.cancel)


def _stop_strings(job: Job, tokenizer: Tokenizer) -> StopStrings:
    texts = [text for stop in job.stop_strings for text in tokenizer.special_tokens_in(stop)]
    named = {text: tokenizer.special_ids[text] for text in texts}
    return StopStrings(job.stop_strings, {text: token for text, token in named.items() if not job.spellings[token]})
