"""What the pipeline returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tmcy.text.parsing import ToolCall


@dataclass(frozen=True)
class Times:
    """The times of the engine's `RequestMetrics`, as plain data: Unix microseconds, or 0 for what never happened."""

    enqueue_time: int
    scheduled_time: int
    first_token_time: int
    finish_time: int


@dataclass
class Response:
    """An answer or, when streaming, what is new in it. Counts are always those of the answer so far.

    Attributes:
        finish_reason: "stop", "length", "abort" or "error". None until the last piece, which alone
            carries the arrays, the prompt's scores, `cached_tokens`, errors, `stop_string`,
            `weight_version`, `metrics` and `tool_calls`.
        token_ids: Without the stop token, unless `include_stop_str_in_output`. When a stop string
            ends the answer, they run to the token that completed it.
        logprobs: For each of `token_ids`, a dict from id to log-probability.
        prompt_logprobs: The same for each token of the prompt after the first, or after `logprob_start_len`.
        ppl: The prompt's mean cross-entropy, if `return_ppl`.
        index: The prompt's place in the input.
        choice: Which of the prompt's `n` answers this is.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        error_code: "invalid_request", "context_length_exceeded", "out_of_memory",
            "engine_unavailable" or "internal_error".
        stop_string: The one of `stop_words` that was found in the text.
        weight_version: That of the weights that gave the answer.
        content, reasoning_content: The parts of `text` that are the reply and the reasoning, without their
            markup. Like `text`, they come in pieces. They are None unless the answer is parsed: when tools
            may be called, or reasoning is split off.
        tool_calls: The calls that the answer makes, whole, on its last piece.
    """

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: str | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    index: int = 0
    choice: int = 0
    logits: Any = None
    last_hidden_state: Any = None
    prompt_logprobs: list[dict[int, float]] | None = None
    ppl: float | None = None
    cached_tokens: int = 0
    error_code: str | None = None
    error_message: str | None = None
    stop_string: str | None = None
    weight_version: int | None = field(default=None, compare=False)
    metrics: Times | None = field(default=None, compare=False, repr=False)
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    hidden_states: Any = None

    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's message in OpenAI's form, to be added to its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        message = {"role": "assistant", "content": self.text if self.content is None else self.content}
        parsed = {"reasoning_content": self.reasoning_content, "tool_calls": calls}
        return message | {name: value for name, value in parsed.items() if value}

    def extend(self, later: Response) -> Response:
        """Takes in the next piece of the same answer, and returns this response."""
        text, token_ids, logprobs = self.text + later.text, self.token_ids, self.logprobs
        token_ids += later.token_ids
        if later.logprobs is not None:
            logprobs = [] if logprobs is None else logprobs
            logprobs += later.logprobs
        content, reasoning = (
            _joined(self.content, later.content),
            _joined(self.reasoning_content, later.reasoning_content),
        )
        vars(self).update(vars(later), text=text, token_ids=token_ids, logprobs=logprobs)
        self.content, self.reasoning_content = content, reasoning
        return self


def _joined(earlier: str | None, later: str | None) -> str | None:
    return earlier if later is None else (earlier or "") + later
