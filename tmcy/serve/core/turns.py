"""Builds Chat Completions' messages from a history that lists texts, reasoning, calls and results one by one."""

from __future__ import annotations

from tmcy.serve.core.wire import Json


class Turns:
    """An assistant's items in a row make one turn, and so do system texts: many templates refuse two of either."""

    def __init__(self) -> None:
        self._turns: list[Json] = []  # their texts are lists, until `messages` joins them
        self._call_names: dict[str, str] = {}

    @property
    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [turn | {key: "\n\n".join(turn[key]) for key in texts if key in turn} for turn in self._turns]

    def add_text(self, role: str, text: str) -> None:
        self._turn(role, goes_on=role != "user")["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)
        self._call_names[call_id] = name

    def add_result(self, call_id: str, text: str) -> None:
        name = {"name": self._call_names[call_id]} if call_id in self._call_names else {}  # some templates print it
        self._turns.append({"role": "tool", "content": [text], "tool_call_id": call_id, **name})

    def _turn(self, role: str, goes_on: bool = True) -> Json:
        if not (goes_on and self._turns and self._turns[-1]["role"] == role):
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]
