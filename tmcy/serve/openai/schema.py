"""The bodies of requests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tmcy.core.generation_config import GenerationConfig
from tmcy.serve.core.schema import Count, GenerationBody, Many, Part, Prompts, TemplateFields, ids_in
from tmcy.serve.core.service import Conversation
from tmcy.serve.core.wire import Json

_USUAL_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}
"""The last two are what Llama 3 and InternLM call a tool's result."""


class StreamOptions(Part):
    include_usage: bool | None = None


class StructuredOutputs(Part):
    """vLLM's spelling of `response_format`."""

    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None

    def response_format(self) -> Json:
        given = {kind: value for kind, value in self if value not in (None, False)}
        if len(given) != 1:
            raise ValueError("structured_outputs must have exactly one of json, json_object, regex, choice and grammar")
        [(kind, value)] = given.items()
        if kind == "json_object":
            return {"type": kind}
        return {"type": kind, kind: {"schema": value} if kind == "json_schema" else value}


class ChoicesRequest(GenerationBody):
    """What the two kinds of completion share."""

    model: str
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    response_format: dict[str, Any] | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # only describes the request

    # vLLM's.
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def generation_config(self, defaults: Mapping[str, Any], **settings: Any) -> GenerationConfig:
        response_format = self.response_format and {k: v for k, v in self.response_format.items() if v is not None}
        if self.structured_outputs is not None:
            if (response_format or {}).get("type") not in (None, "text"):
                raise ValueError("give response_format or structured_outputs, not both")
            response_format = self.structured_outputs.response_format()
        own = {
            "n": self.n,
            "max_new_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "response_format": response_format,
            "prompt_logprobs": self.prompt_logprobs,
        }
        return super().generation_config(defaults, **own | settings)


class CompletionRequest(ChoicesRequest):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Literal[""] | None = None

    def count_ids(self) -> int:
        return ids_in(self.prompt)


class ChatMessage(Part):
    model_config = ConfigDict(extra="allow")  # the template decides what else it reads

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython", "environment"]
    content: str | Many[dict[str, Any]] | dict[str, Any] | None = None  # a tool's result may be an object

    def turn(self) -> Json:
        turn = dict(self) | {"role": _USUAL_ROLES.get(self.role, self.role)}
        if self.content is None and isinstance(turn.get("refusal"), str):
            turn["content"] = turn.pop("refusal")
        return {name: value for name, value in turn.items() if value is not None}


class Function(Part):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function

    def plain(self) -> Json:
        return {"type": "function", "function": {name: value for name, value in self.function if value is not None}}


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: Many[Tool]


class AllowedToolsChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    def plain(self) -> Json:
        tools = [tool.plain() for tool in self.allowed_tools.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.allowed_tools.mode, "tools": tools}}


class ChatPrompt(TemplateFields):
    """The fields that decide a chat's prompt."""

    tools: Many[Tool] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def conversation(self, messages: list[ChatMessage], **options: Any) -> Conversation:
        names = ("reasoning_effort", "verbosity", "add_generation_prompt", "continue_final_message")
        return Conversation(
            [message.turn() for message in messages],
            [tool.plain() for tool in self.tools or ()],
            variables=self.template_variables(**{name: getattr(self, name) for name in names}),
            add_special_tokens=self.add_special_tokens,
            **options,
        )


class ChatRequest(ChoicesRequest, ChatPrompt):
    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[Tool | AllowedToolsChoice, Field(discriminator="type")] | None
    ) = None
    parallel_tool_calls: bool | None = None
    modalities: Many[Literal["text"]] | None = None

    # These concern OpenAI's own records, routing and caches, and never change an answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None
