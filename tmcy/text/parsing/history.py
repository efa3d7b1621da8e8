"""Rewrites a conversation in OpenAI's form where a template would refuse or drop part of it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tmcy.text.messages import Turn, turns_of
from tmcy.text.parsing.detection import Habits
from tmcy.text.parsing.formats import CallFormat

_INTERNLM_PLUGIN = " name=<|plugin|>"


def adapt(turns: list[Turn], tools: Sequence[Any] | None, habits: Habits) -> list[Turn]:
    """The turns, which are the caller's own copies, are changed in place too."""
    for turn in turns:
        _copy_reasoning(turn, habits)
        if habits.needs_short_ids:
            _shorten_ids(turn)
    if habits.renders_one_call:
        turns = list(_one_call_a_turn(turns))
    if habits.variants and not habits.renders_calls and habits.variants[0].members is None:
        for turn in turns:
            _write_calls(turn, habits.variants[0])
    if tools and not habits.renders_tools:
        _add_tools(turns, [tool.get("function", tool) for tool in tools], habits)
    return turns


def _calls(turn: Turn) -> list[Turn]:
    """A turn's calls, if they are all well formed. What is not is left for the template to judge."""
    calls = turn.get("tool_calls")
    if isinstance(calls, list) and all(isinstance(c, dict) and isinstance(c.get("function"), dict) for c in calls):
        return calls
    return []


def _copy_reasoning(turn: Turn, habits: Habits) -> None:
    reasoning = turn.get("reasoning_content") or turn.get("reasoning")
    clashes = habits.calls == "harmony" and turn.get("content") and turn.get("tool_calls")  # its template raises
    if habits.reasoning_key and isinstance(reasoning, str) and not clashes and not turn.get(habits.reasoning_key):
        turn[habits.reasoning_key] = reasoning


def _shorten_ids(turn: Turn) -> None:
    for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in _calls(turn))]:
        if isinstance(id := holder.get(key), str) and not re.fullmatch("[a-zA-Z0-9]{9}", id):
            holder[key] = hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Gives each call a turn of its own, followed by its result."""
    position = 0
    while position < len(turns):
        turn, position = turns[position], position + 1
        if len(calls := _calls(turn)) < 2:
            yield turn
            continue
        results: dict[str, list[Turn]] = {}
        while position < len(turns) and turns[position].get("role") == "tool":
            results.setdefault(str(turns[position].get("tool_call_id")), []).append(turns[position])
            position += 1
        for index, call in enumerate(calls):
            yield ({"role": turn.get("role"), "content": ""} if index else turn) | {"tool_calls": [call]}
            if waiting := results.get(str(call.get("id"))):
                yield waiting.pop(0)
        for unmatched in results.values():
            yield from unmatched


def _write_calls(turn: Turn, form: CallFormat) -> None:
    """Puts a turn's calls into its text, as the model wrote them."""
    if (calls := _calls(turn)) and isinstance(content := turn.get("content") or "", str):
        turn["content"] = content + _written(calls, form)
        del turn["tool_calls"]


def _written(calls: list[Turn], form: CallFormat) -> str:
    """Calls in a format whose arguments are a JSON object."""
    written = []
    for call in calls:
        name, arguments = str(call["function"].get("name")), call["function"].get("arguments") or "{}"
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments, strict=False)
        value = {"name": name, form.arguments_key: arguments} if form.head is None else arguments
        head = (form.head or "").replace("{name}", name).replace("{id}", str(call.get("id")))
        written.append(head + json.dumps(value, ensure_ascii=False) + form.tail)
    begin, end, separator = (text.replace("{}", "") for text in (form.begin, form.end, form.separator or ""))
    return begin + (separator or f"{end}\n{begin}").join(written) + end


def _add_tools(turns: list[Turn], functions: list[Mapping[str, Any]], habits: Habits) -> None:
    """Shows the tools to the families whose templates take no `tools`, in the place where each expects them."""
    has_system = bool(turns) and turns[0].get("role") == "system"
    listed = json.dumps(functions, ensure_ascii=False)
    if habits.calls == "internlm":
        turns.insert(int(has_system), {"role": "system" + _INTERNLM_PLUGIN, "content": listed})
        for turn in turns:
            if turn.get("role") == "tool":
                turn["role"] = "environment" + _INTERNLM_PLUGIN
    elif habits.calls == "phi4":
        if not has_system:
            turns.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
        turns[0].setdefault("tools", listed)
    elif habits.calls == "deepseek" and habits.variants[0].members is None:
        example = _written([{"function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}], habits.variants[0])
        text = f"## Tools\nYou can call these tools:\n{listed}\n\nWrite a call in exactly this form:\n{example}"
        if has_system:
            text = f"{turns_of([turns.pop(0)])[0]['content']}\n\n{text}"
        turns.insert(0, {"role": "system", "content": text})
