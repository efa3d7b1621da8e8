"""A request's tools, as the plain functions that chat templates know."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from tmcy.serve.core.schema import Many, Part
from tmcy.serve.core.wire import Json

CUSTOM_INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""


class Named(Part):
    """A tool, or a reference to one."""

    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        """The name that the model sees."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Function(Named):
    type: Literal["function"]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def in_chat_form(self) -> Json:
        fields = self.model_dump(include={"description", "parameters", "strict"}, exclude_none=True)
        return {"type": "function", "function": {"name": self.function_name, **fields}}


class InputFormat(Part):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Custom(Named):
    """A tool that takes one text."""

    type: Literal["custom"]
    description: str | None = None
    format: InputFormat = InputFormat(type="text")

    def in_chat_form(self) -> Json:
        syntax, grammar = self.format.syntax, self.format.definition
        text = {"type": "string", "description": f"Text in this {syntax} grammar:\n{grammar}" if grammar else "Text."}
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        function = {"name": self.function_name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


ClientTool = Annotated[Function | Custom, Field(discriminator="type")]


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Many[ClientTool]

    def members(self) -> Iterable[Function | Custom]:
        """The namespace's description comes once, before its first tool's."""
        for index, tool in enumerate(self.tools):
            texts = filter(None, (None if index else self.description, tool.description))
            yield tool.model_copy(update={"namespace": self.name, "description": "\n\n".join(texts)})


class WebSearch(Part):
    """A search that OpenAI would run. Codex offers it in every request."""

    type: Literal["web_search"]


Tool = Annotated[Function | Custom | Namespace | WebSearch, Field(discriminator="type")]


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[ClientTool]

    def in_chat_form(self) -> Json:
        tools = [tool.in_chat_form() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


ToolChoice = (
    Literal["none", "auto", "required"] | Annotated[Function | Custom | AllowedTools, Field(discriminator="type")]
)


def callable_tools(tools: list[Tool]) -> dict[str, Function | Custom]:
    """The tools that the model may call, by the names that it sees. Web search is left out, or refused if alone."""
    found: dict[str, Function | Custom] = {}
    offered = [entry for entry in tools if not isinstance(entry, WebSearch)]
    if tools and not offered:
        raise ValueError("tools.0.type is web_search, a hosted tool, and this server runs none")
    for entry in offered:
        for tool in entry.members() if isinstance(entry, Namespace) else [entry]:
            if found.setdefault(tool.function_name, tool) is not tool:
                raise ValueError(f"two tools have one name: {tool.function_name!r}")
    return found
