"""What a parser gives, and the message that it adds up to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    """A tool call begins. `index` counts the answer's calls from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the latest call's arguments. They join to a JSON object, unless the model broke off a long call."""

    index: int
    text: str


Delta = Reasoning | Content | CallStart | CallArguments


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = ""


class Message:
    """An assistant's message, gathered from deltas."""

    def __init__(self) -> None:
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[CallStart, list[str]]] = []

    @classmethod
    def of(cls, deltas: Iterable[Delta]) -> Message:
        message = cls()
        for delta in deltas:
            message.add(delta)
        return message

    def add(self, delta: Delta) -> None:
        match delta:
            case Content(text):
                self._content.append(text)
            case Reasoning(text):
                self._reasoning.append(text)
            case CallStart():
                self._calls.append((delta, []))
            case CallArguments(index, text):
                self._calls[index][1].append(text)

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def reasoning_content(self) -> str | None:
        return "".join(self._reasoning) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(start.name, "".join(pieces), start.id) for start, pieces in self._calls]
