"""The body of a request, and the conversation that it stands for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tmcy.serve.core.schema import Count, GenerationBody, Many, Part, TemplateFields
from tmcy.serve.core.service import Conversation
from tmcy.serve.core.turns import Turns
from tmcy.serve.core.wire import Json
from tmcy.serve.responses.tools import CUSTOM_INPUT, Named, Tool, ToolChoice, callable_tools


class Text(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Texts = str | Many[Annotated[Text | Refusal, Field(discriminator="type")]]


class Message(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class Reasoning(Part):
    type: Literal["reasoning"]
    content: Texts = ""
    summary: Texts = ""


class FunctionCall(Named):
    type: Literal["function_call"]
    call_id: str
    arguments: str


class CustomCall(Named):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str

    @property
    def arguments(self) -> Json:
        return {CUSTOM_INPUT: self.input}


class CallOutput(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Texts


def _with_type(item: Any) -> Any:
    """A message may leave its type out."""
    if isinstance(item, dict) and item.get("type") == "item_reference":
        raise ValueError("this server stores nothing, so it needs whole items, not 'item_reference'; send store: false")
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Part):
    format: Format = Format(type="text", schema=None)
    verbosity: str | None = None

    def response_format(self) -> Json | None:
        kind = self.format.type
        if kind == "json_schema":
            return {"type": kind, kind: {"schema": self.format.json_schema}}
        return None if kind == "text" else {"type": kind}


class ReasoningOptions(Part):
    effort: str | None = None


class InputRequest(TemplateFields):
    """The fields that decide the prompt."""

    model: str | None = None
    input: str | Many[Item]
    instructions: str | None = None
    tools: Many[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] | None = None

    # These are refused with the reason, which is that the server stores nothing.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None

    def chat(self) -> Conversation:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise ValueError(f"{name} needs stored state, and this server keeps none; send all the items in input")
        turns = Turns()
        if self.instructions:
            turns.add_text("system", self.instructions)
        for item in [Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, Message):
                turns.add_text("system" if item.role == "developer" else item.role, _joined(item.content))
            elif isinstance(item, Reasoning):
                turns.add_reasoning(_joined(item.content or item.summary))
            elif isinstance(item, (FunctionCall, CustomCall)):
                turns.add_call(item.call_id, item.function_name, item.arguments)
            else:
                turns.add_result(item.call_id, _joined(item.output))
        return Conversation(
            turns.messages,
            [tool.in_chat_form() for tool in callable_tools(self.tools).values()],
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.in_chat_form(),
            self.parallel_tool_calls,
            self.template_variables(reasoning_effort=self.reasoning.effort, verbosity=self.text.verbosity),
            split_reasoning=True,
        )


class ResponsesRequest(InputRequest, GenerationBody):
    max_output_tokens: Count | None = None
    include: Many[str] = []
    top_logprobs: Count | None = None

    # These concern OpenAI's own records, routing, caches and hosted tools, and never change an answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    user: str | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = None


def _joined(content: str | list[Text | Refusal]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
