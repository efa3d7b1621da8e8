"""The first release's interface to tool calls, which gives each call whole. `tmcy.text.parsing` does the work."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Protocol

from tmcy.text.parsing import AnswerParser, CallArguments, CallStart, Delta, ToolCall
from tmcy.text.parsing.formats import CALL_FORMATS, REASONING_FORMATS, Opening
from tmcy.text.parsing.guidance import call_schema
from tmcy.text.parsing.parser import Syntax
from tmcy.text.parsing.tools import Tool

__all__ = ["PARSERS", "BareCalls", "TaggedCalls", "ToolCall", "ToolCallParser", "call_schema", "detect_parser"]

Part = str | ToolCall


class ToolCallParser(Protocol):
    def push(self, text: str) -> list[Part]: ...

    def finish(self) -> list[Part]: ...


class _WholeCalls:
    FORMAT: str

    def __init__(self, names: Collection[str]) -> None:
        tools, calls = {name: Tool(name, {}, is_strict=False) for name in names}, CALL_FORMATS[self.FORMAT]
        syntax = Syntax(REASONING_FORMATS["think"], Opening.FRESH, False, calls, tools, held_arguments=math.inf)
        self._parser = AnswerParser(syntax, new_id=str)

    def push(self, text: str) -> list[Part]:
        return _parts(self._parser.push(text))

    def finish(self) -> list[Part]:
        return _parts(self._parser.finish())


class TaggedCalls(_WholeCalls):
    FORMAT, OPEN, CLOSE = "hermes", "<tool_call>", "</tool_call>"


class BareCalls(_WholeCalls):
    FORMAT, TAG = "llama3", "<|python_tag|>"


PARSERS: dict[str, type[TaggedCalls | BareCalls]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen2d5", "qwen3"), TaggedCalls),
    "llama3": BareCalls,
}


def detect_parser(template_sources: Iterable[str]) -> str | None:
    """Which of PARSERS a template's text mentions. `ChatFormat` knows more formats, and tells them apart."""
    text = "".join(template_sources)
    return "hermes" if TaggedCalls.OPEN in text else "llama3" if "ipython" in text else None


def _parts(deltas: list[Delta]) -> list[Part]:
    parts: list[Part] = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            name = delta.name
        else:
            parts.append(ToolCall(name, delta.text) if isinstance(delta, CallArguments) else delta.text)
    return parts
