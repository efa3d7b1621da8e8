"""Learns a chat template's habits by having it render small conversations."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from tmcy.text.messages import Turn
from tmcy.text.parsing.deltas import CallStart, Message
from tmcy.text.parsing.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, Opening
from tmcy.text.parsing.parser import AnswerParser, Syntax
from tmcy.text.parsing.tools import ToolUse

_QUESTION, _ANSWER, _THOUGHT, _NAME = "ProbeQuestion", "ProbeAnswer", "ProbeThought", "probe_tool"
_RULE, _REMARK = "ProbeRule", "ProbeRemark"
_TEXT = "two words"
_ARGUMENTS = {"count": 7, "text": _TEXT}
_PARAMETERS = {
    "count": {"type": "integer", "description": "A count."},
    "text": {"type": "string", "description": "A text."},
}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": [*_PARAMETERS]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}}]
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_0123456789abcdef01234567"
_TAGS = {tag for tags in REASONING_FORMATS.values() if not tags.channels for tag in (tags.open, tags.close)}

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The values of `reasoning_effort` that the protocols define, from least to most."""


@dataclass(frozen=True)
class Habits:
    """What a template does.

    Attributes:
        calls: The name of its call format, and `variants` that format's variants, with its own first.
        reasoning: The name of its reasoning format.
        header: The end of the text that opens an assistant's turn.
        renders_tools, renders_calls: Whether the prompt shows the tools, and the calls of earlier turns.
        renders_one_call: It refuses or drops a second call in one turn.
        needs_short_ids: It refuses a call id that is not nine letters and digits.
        renders_json_results: It shows a tool's result that is an object, and not text.
        renders_later_system: It shows a system turn that is not the first turn, and keeps the first.
        drops_system_in_loop: It shows the system text only when the user has the last turn.
        needs_alternation: It refuses two user turns in a row.
        refuses_preamble: It refuses a turn with reasoning, text and a call.
        efforts: Those of EFFORTS that it takes.
    """

    calls: str | None
    variants: tuple[CallFormat, ...]
    reasoning: str | None
    header: str
    renders_tools: bool
    renders_calls: bool
    renders_one_call: bool
    needs_short_ids: bool
    renders_json_results: bool
    renders_later_system: bool
    drops_system_in_loop: bool
    needs_alternation: bool
    refuses_preamble: bool
    efforts: tuple[str, ...]


def detect(render: Callable[..., str], source: str, added_tokens: Collection[str], family: str | None) -> Habits:
    """`render` and `source` are the template's. `family`, if given, is the only call format to consider."""

    def whole(*turns: Turn, **variables: Any) -> str:
        try:
            return render(turns, **{"tools": _TOOLS, **variables})
        except ValueError:
            return ""

    def turn(message: Turn) -> str:
        return whole(question, message, add_generation_prompt=False).rpartition(_QUESTION)[2]

    def shows(*turns: Turn, **variables: Any) -> bool:
        """Whether the prompt has the text of every turn."""
        text = whole(*turns, **variables) or whole(*turns, tools=None, **variables)
        return all(each["content"] in text for each in turns)

    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    rule, remark = {"role": "system", "content": _RULE}, {"role": "system", "content": _REMARK}
    result = {"role": "tool", "tool_call_id": _SHORT_ID, "name": _NAME, "content": _ANSWER}
    loop = _calling(_SHORT_ID), result
    prompt = whole(question)
    header = (prompt or whole(question, tools=None)).rpartition(_QUESTION)[2]
    header = header[: min((header.index(tag) for tag in _TAGS if tag in header), default=None)].rstrip()
    rendered = turn(_calling(_SHORT_ID))
    renders_calls = _TEXT in rendered
    families = [family] if family else list(CALL_FORMATS)
    if renders_calls:
        ending = turn(answer).rpartition(_ANSWER)[2]
        text = rendered.lstrip().removeprefix(header.lstrip()).removesuffix(ending)
        found = _first(families, lambda name, variant: _parses(name, variant, text))
    else:
        # InternLM2's template is plain ChatML, and only its vocabulary tells of tools.
        shown = source + "".join(token for token in added_tokens if token == "<|action_start|>")
        found = _first(families, lambda _, variant: _shows(shown, variant.evidence))
    name = found[0] if found else family
    variants = sorted(CALL_FORMATS[name], key=lambda variant: (name, variant) != found) if name else []
    return Habits(
        calls=name,
        variants=tuple(variants),
        reasoning=_reasoning_format(source, name),
        header=header[-16:],
        renders_tools=_NAME in prompt,
        renders_calls=renders_calls,
        renders_one_call=renders_calls and turn(_calling(_SHORT_ID, _SHORT_ID[::-1])).count(_TEXT) < 2,
        needs_short_ids=renders_calls and not turn(_calling(_LONG_ID)),
        renders_json_results=_ANSWER in whole(question, _calling(_SHORT_ID), result | {"content": {"text": _ANSWER}}),
        renders_later_system=shows(rule, question, answer, remark, question),
        drops_system_in_loop=shows(rule, question) and shows(question, *loop) and not shows(rule, question, *loop),
        needs_alternation=shows(question) and not shows(question, question),
        refuses_preamble=renders_calls and not turn(_calling(_SHORT_ID) | answer | {"reasoning_content": _THOUGHT}),
        efforts=tuple(effort for effort in EFFORTS if shows(question, reasoning_effort=effort)),
    )


def _calling(*ids: str) -> Turn:
    calls = [{"id": id, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _first(families: Iterable[str], fits: Callable[[str, CallFormat], bool]) -> tuple[str, CallFormat] | None:
    return next(((name, variant) for name in families for variant in CALL_FORMATS[name] if fits(name, variant)), None)


def _parses(name: str, variant: CallFormat, text: str) -> bool:
    """Whether this variant gives back the probe's call, and leaves no markup before it."""
    tags = REASONING_FORMATS.get(name)
    tags = tags if tags and tags.channels else REASONING_FORMATS["think"]
    for tag in _TAGS:
        text = text.replace(tag, "")
    parser = AnswerParser(Syntax(tags, Opening.FRESH, True, (variant,), ToolUse(_TOOLS).allowed), str)
    deltas = parser.push(text) + parser.finish()
    calls = [(call.name, call.arguments) for call in Message.of(deltas).tool_calls]
    return calls == [(_NAME, json.dumps(_ARGUMENTS))] and isinstance(deltas[0], CallStart)


def _shows(source: str, evidence: Collection[str]) -> bool:
    return bool(evidence) and all(text in source for text in evidence)


def _reasoning_format(source: str, calls: str | None) -> str | None:
    """A template may show only one of the two tags: it opens the reasoning, or cuts it from earlier turns."""
    for name, tags in REASONING_FORMATS.items():
        if tags.channels or tags.wrappers:
            if name == calls:
                return name
        elif tags.open in source or tags.close in source:
            return name
    return None
