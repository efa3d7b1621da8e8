"""Rewrites a conversation in OpenAI's form where a template would refuse or drop part of it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

from tmcy.text.messages import Turn
from tmcy.text.parsing.detection import Habits
from tmcy.text.parsing.formats import CallFormat

_INTERNLM_PLUGIN = " name=<|plugin|>"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers reads any of them


def is_plain(messages: Sequence[Any]) -> bool:
    """Whether every template takes the conversation as it is, so that its habits need not be learnt."""
    if not all(isinstance(turn, Mapping) and not turn.get("tool_calls") for turn in messages):
        return False
    roles = [turn.get("role") for turn in messages]
    return "tool" not in roles and "system" not in roles[1:] and ("user", "user") not in pairwise(roles)


def adapt(turns: list[Turn], tools: Sequence[Any] | None, habits: Habits) -> list[Turn]:
    """The turns, which are the caller's own from `turns_of`, are changed in place too."""
    if not habits.renders_later_system:
        turns = _one_system_turn(turns)
    if habits.drops_system_in_loop and turns[0]["role"] == "system" and turns[-1]["role"] == "tool":
        turns = _system_in_last_question(turns)
    if habits.needs_alternation:
        turns = _join_runs(turns, "user")
    for turn in turns:
        if not (habits.renders_json_results or isinstance(turn["content"], str)):
            turn["content"] = json.dumps(turn["content"], ensure_ascii=False)
        if habits.refuses_preamble:
            _preamble_to_reasoning(turn)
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


def _join_runs(turns: list[Turn], role: str) -> list[Turn]:
    """Makes one turn of each run of `role`'s."""
    joined: list[Turn] = []
    for has_role, each in groupby(turns, lambda turn: turn["role"] == role):
        run = list(each)
        joined += [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)}] if has_role else run
    return joined


def _one_system_turn(turns: list[Turn]) -> list[Turn]:
    """A later system text becomes a user's turn where it stands. In the first turn it would spoil the cached prefix."""
    first, *later = _join_runs(turns, "system")
    return [first, *(turn | {"role": "user"} if turn["role"] == "system" else turn for turn in later)]


def _system_in_last_question(turns: list[Turn]) -> list[Turn]:
    """That is where such a template puts it when the question is the last turn."""
    system, *rest = turns
    if (question := next((turn for turn in reversed(rest) if turn["role"] == "user"), None)) is None:
        return turns
    question["content"] = f"{system['content']}\n\n{question['content']}"
    return rest


def _preamble_to_reasoning(turn: Turn) -> None:
    """Such a template shows the text before a call as reasoning anyway."""
    if "tool_calls" in turn and (thoughts := [turn.pop(key) for key in _REASONING_KEYS if key in turn]):
        texts = [str(text) for text in (thoughts[0], turn["content"]) if text]
        turn.update(reasoning_content="\n\n".join(texts), content="")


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
    has_system = turns[0]["role"] == "system"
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
            text = f"{turns.pop(0)['content']}\n\n{text}"
        turns.insert(0, {"role": "system", "content": text})
