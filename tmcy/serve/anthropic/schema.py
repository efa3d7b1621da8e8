"""The body of a request, and the conversation that it stands for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from tmcy.serve.core.schema import Count, GenerationBody, Many, Part, Stops, TemplateFields
from tmcy.serve.core.service import Conversation
from tmcy.serve.core.turns import Turns
from tmcy.serve.core.wire import Json

_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code's first system block. It is not for the model, and it varies, which would spoil the cached prefix."""


class Text(Part):
    type: Literal["text"]
    text: str


class Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReference(Part):
    """What a client's search for tools finds. The model is shown every tool of the request, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can be called."


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Text | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]

    def add_to(self, turns: Turns) -> None:
        blocks = [Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in blocks:
            if isinstance(block, Thinking):
                turns.add_reasoning(block.thinking)
            elif isinstance(block, ToolUse):
                turns.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResult):  # templates have no other way to mark a failure
                turns.add_result(block.tool_use_id, ("Error: " if block.is_error else "") + _joined(block.content))
        if texts := [block for block in blocks if isinstance(block, Text)]:
            turns.add_text(self.role, _joined(texts))


class Tool(Part):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def in_chat_form(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        function = {name: value for name, value in (fields | {"strict": self.strict}).items() if value is not None}
        return {"type": "function", "function": function}


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_chat_form(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class Format(Part):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: Format | None = None


class CountRequest(TemplateFields):
    """The fields that decide the prompt."""

    model: str
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Text] = ""
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the earlier spelling of output_config.format

    # These concern Anthropic's own records, routing and caches.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None

    def chat(self) -> Conversation:
        turns = Turns()
        system = self.system
        if not isinstance(system, str):
            system = _joined(block for block in system if not block.text.startswith(_BILLING_LINE))
        if system:
            turns.add_text("system", system)
        for message in self.messages:
            message.add_to(turns)
        messages = turns.messages
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        variables = self.template_variables(
            enable_thinking=self.thinking and self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            continue_final_message=continues or None,
        )
        return Conversation(
            messages,
            [tool.in_chat_form() for tool in self.tools],
            self.tool_choice.in_chat_form(),
            not self.tool_choice.disable_parallel_tool_use,
            variables,
            split_reasoning=True,
        )


class MessagesRequest(CountRequest, GenerationBody):
    model: str
    max_tokens: Count
    stop_sequences: Stops | None = None

    def response_format(self) -> Json | None:
        wanted = self.output_config.format or self.output_format
        return None if wanted is None else {"type": "json_schema", "json_schema": {"schema": wanted.json_schema}}


def _joined(content: str | Iterable[Text | ToolReference]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
