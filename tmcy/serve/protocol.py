"""The bodies of requests. A field that is not named here is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from tmcy.core.generation_config import GenerationConfig
from tmcy.serve.settings import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Count = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_SAME_NAME = (
    *("n", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "response_format", "ignore_eos", "min_new_tokens", "stop_token_ids", "skip_special_tokens"),
    *("include_stop_str_in_output", "logprobs_mode"),
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    """What the two kinds of completion share."""

    model_config = ConfigDict(extra="forbid")

    model: str
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    response_format: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # only describes the request

    # Beyond OpenAI's API. These are GenerationConfig's.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool | None = None
    min_new_tokens: Count | None = None
    stop_token_ids: list[Count] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None

    def generation_config(self, defaults: Mapping[str, Any], **settings: Any) -> GenerationConfig:
        """`settings` go before the request's fields, and those before `defaults`. None is "not given"."""
        given = {name: getattr(self, name) for name in _SAME_NAME} | {
            "max_new_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "random_seed": self.seed,
            "stop_words": [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop],
        }
        chosen = {name: value for name, value in [*given.items(), *settings.items()] if value is not None}
        return GenerationConfig(**{"do_sample": True, **defaults, **chosen})


class CompletionRequest(GenerationRequest):
    prompt: StrictStr | list[StrictInt] | list[StrictStr] | list[list[StrictInt]]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Literal[""] | None = None


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # the template decides what else it reads

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    modalities: list[Literal["text"]] | None = None

    # These go to the chat template.
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # These concern OpenAI's own records, routing and caches, and never change an answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prediction: dict[str, Any] | None = None
