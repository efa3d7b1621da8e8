"""Finds tool calls in an answer as it streams.

A call is given whole, once its end has been seen, so the result never depends on where the pieces
end. Whatever looks like a call but is not one, by its syntax or its name, is given back as text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tmcy.text.streaming import opening


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


Part = str | ToolCall


class ToolCallParser(Protocol):
    def push(self, text: str) -> list[Part]: ...

    def finish(self) -> list[Part]: ...


class TaggedCalls:
    """The Hermes and Qwen form: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere in the text."""

    OPEN, CLOSE = "<tool_call>", "</tool_call>"

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""  # a possible call, with the white space before it
        self._called = False

    def push(self, text: str) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            tag = self._held.find(self.OPEN)
            prose = self._held[: tag if tag >= 0 else opening(self._held, self.OPEN)].rstrip()
            if prose:
                parts.append(prose)
                self._held = self._held[len(prose) :]
            if tag < 0 or (end := self._find_close()) < 0:
                return parts
            parts.append(self._take(end, end + len(self.CLOSE)))

    def finish(self) -> list[Part]:
        if self.OPEN in self._held:  # some models end their turn without the closing tag
            return [self._take(len(self._held), len(self._held))]
        return [self._held] if self._held and not (self._called and self._held.isspace()) else []

    def _find_close(self) -> int:
        """The first closing tag that is not inside a JSON string."""
        end = self._held.find(self.CLOSE)
        while end >= 0 and self._held[:end].replace("\\\\", "").replace('\\"', "").count('"') % 2:
            end = self._held.find(self.CLOSE, end + 1)
        return end

    def _take(self, body_end: int, end: int) -> Part:
        written, self._held = self._held[:end], self._held[end:]
        calls = _parse_calls(written[:body_end].partition(self.OPEN)[2], self._names)
        if len(calls) != 1:
            return written
        self._called = True
        return calls[0]


class BareCalls:
    """The Llama 3 form: the whole answer is `{"name": ..., "parameters": {...}}`, or several between semicolons."""

    TAG = "<|python_tag|>"

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._is_prose = False

    def push(self, text: str) -> list[Part]:
        self._held += text
        start = self._held.lstrip()
        self._is_prose = self._is_prose or not (start.startswith(("{", self.TAG)) or self.TAG.startswith(start))
        if not self._is_prose or not self._held:
            return []
        prose, self._held = self._held, ""
        return [prose]

    def finish(self) -> list[Part]:
        held, self._held = self._held, ""
        calls = _parse_calls(held.lstrip().removeprefix(self.TAG), self._names)
        return [*calls] if calls or not held else [held]


PARSERS: dict[str, type[TaggedCalls | BareCalls]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen2d5", "qwen3"), TaggedCalls),
    "llama3": BareCalls,
}


def detect_parser(template_sources: Iterable[str]) -> str | None:
    """The form of call that a chat template teaches the model."""
    text = "".join(template_sources)
    return "hermes" if TaggedCalls.OPEN in text else "llama3" if "ipython" in text else None


def call_schema(parameters_by_name: Mapping[str, Mapping[str, Any] | None]) -> dict[str, Any]:
    """The JSON schema of one call to any of these tools, in the form that `BareCalls` reads."""
    calls, definitions = [], {}
    for index, (name, parameters) in enumerate(parameters_by_name.items()):
        place = f"#/$defs/{index}"
        schema = {"type": "object", **(parameters or {"additionalProperties": False})}
        definitions[str(index)] = _moved(schema, place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """A schema whose references to its own parts still hold when it stands at `place` in another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved


_SEPARATOR = re.compile(r"[\s;]*")


def _parse_calls(text: str, names: Collection[str]) -> list[ToolCall]:
    """The calls that `text` consists of, or none if it holds anything else."""
    calls, decoder = [], json.JSONDecoder()
    position = len(text) - len(text.lstrip())
    while position < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict) or not isinstance(value.get("name"), str) or value["name"] not in names:
            return []
        arguments = value.get("arguments", value.get("parameters", {}))
        if not isinstance(arguments, dict):
            return []
        calls.append(ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False)))
        position = gap.end() if (gap := _SEPARATOR.match(text, position)) else position
    return calls
