"""Writes the grammar of an answer: optional reasoning, and then calls, text or the `response_format`.

llguidance's lexer is greedy and never goes back. So each stretch of fixed text is one terminal, and free
text that a marker ends is one lazy terminal that includes the marker.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tmcy.core import checks
from tmcy.text.grammar.response_format import MAX_CHARACTERS, any_of, composite, token_set
from tmcy.text.parsing.formats import BARE_JSON, CallFormat, Members, Opening, pieces
from tmcy.text.parsing.parser import Syntax
from tmcy.text.parsing.tools import ANNOTATIONS, Schema, Text, Tool

_SPACE = r"[ \n]"
_ANY = "(?s:.*)"
_PLACEHOLDERS = {
    "\n": f"{_SPACE}{{0,2}}",
    "{}": f"{_SPACE}{{0,2}}",
    "{id}": "[a-zA-Z0-9]{9}",
    "{key}": "[a-zA-Z0-9_.-]+",
}
_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}


class Lark:
    """A grammar that is being written. Each method returns an expression for use in a rule.

    Args:
        tokens: The tokens of the markup that text in a grammar cannot match, by their spelling.
        in_text: The ids of all such tokens that free text may contain.
    """

    def __init__(self, tokens: Mapping[str, int], in_text: Iterable[int]) -> None:
        self._tokens, self._in_text = tokens, set(in_text)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}
        self._parts: dict[str, tuple[str, dict[str, Any]]] = {}
        self._size = 0

    def response_format(self, start: str) -> dict[str, Any]:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return composite("\n".join([f"start: {start}", *rules]), dict(self._parts.values()))

    def rule(self, *alternatives: str, prefix: str = "r", options: str = "") -> str:
        body = " | ".join(alternative.strip() or '""' for alternative in alternatives)
        return self._rules.setdefault((options, body), f"{prefix}{len(self._rules)}")

    def part(self, response_format: Mapping[str, Any], owner: str, **options: Any) -> str:
        """Another grammar, inside this one."""
        part = {"response_format": response_format, "owner": owner, **options}
        identity = json.dumps([response_format, options], default=str)
        if identity not in self._parts:
            self._parts[identity] = f"part{len(self._parts)}", part
        self._size += len(identity)
        if self._size > MAX_CHARACTERS:
            raise ValueError(f"with {owner}, the grammar passes its limit of {MAX_CHARACTERS:,} characters")
        return "@" + self._parts[identity][0]

    def fixed(self, pattern: str, **values: str) -> str:
        """The text of a pattern, with these values for its placeholders."""
        items: list[str] = []
        regex = ""
        for piece in pieces(pattern):
            if piece[0] == "{" and piece[1:-1] in values:
                regex += _literal(values[piece[1:-1]])
            elif piece in _PLACEHOLDERS:
                regex += _PLACEHOLDERS[piece]
            else:
                for index, text in enumerate(self._splitter.split(piece)):
                    if index % 2:
                        items, regex = [*items, _terminal(regex), f"<[{self._tokens[text]}]>"], ""
                    else:
                        regex += _literal(text)
        return " ".join(filter(None, [*items, _terminal(regex)]))

    def text(self, banned: Iterable[str], regex: str = "(?s:.+)", with_tokens: bool = True) -> str:
        """Free text, perhaps none, that has none of `banned` in it."""
        banned = sorted(banned)
        terminal = self.rule(f"/{regex}/" + (f" & ~/{_ANY}{any_of(banned)}{_ANY}/" if banned else ""), prefix="T")
        ids = self._ids(banned) if with_tokens else ""
        return f"{terminal}? ({ids} {terminal}?)*" if ids else f"{terminal}?"

    def text_through(self, marker: str, banned: Iterable[str] = (), with_tokens: bool = True) -> str:
        """Free text and then `marker`. The text has neither that nor any of `banned` in it."""
        others = sorted(set(banned) - {marker})
        ids = self._ids([marker, *others]) if with_tokens else ""
        start = f"({self.text([marker, *others], with_tokens=False)} {ids})* " if ids else ""
        lead = self._splitter.split(marker)[0]  # what comes before the marker's first token
        if not lead:
            return f"{start}{self.text([marker, *others], with_tokens=False)} {self.fixed(marker)}"
        excluded = others if lead == marker else [marker, *others]
        body = f"/{_ANY}{_literal(lead)}/" + (f" & ~/{_ANY}{any_of(excluded)}{_ANY}/" if excluded else "")
        terminal = self.rule(body, prefix="T")
        if lead == marker:
            return start + self.rule(terminal, options="[lazy]")
        return f"{start}{terminal} {self.fixed(marker.removeprefix(lead))}"

    def _ids(self, banned: list[str]) -> str:
        taken = {self._tokens[text] for marker in banned for text in self._splitter.findall(marker)}
        return self.rule(token_set(ids)) if (ids := self._in_text - taken) else ""


def _literal(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def _terminal(regex: str) -> str:
    """A terminal cannot be empty, so one of mere white space is optional instead."""
    if regex.replace(_PLACEHOLDERS["{}"], ""):
        return f"/{regex}/"
    return f"/{_SPACE}{{1,2}}/?" if regex else ""


class AnswerGrammar:
    """The grammar of one request.

    Args:
        may_reason: The model is known to reason, so it may begin with that.
        is_forced: The answer is calls and nothing else.
        parallel: There may be several calls.
        answer: The request's `response_format`, if it has one.
    """

    def __init__(
        self, lark: Lark, syntax: Syntax, may_reason: bool, is_forced: bool, parallel: bool, answer: Schema | None
    ) -> None:
        self._lark, self._syntax, self._answer = lark, syntax, answer
        self._may_reason, self._is_forced, self._parallel = may_reason, is_forced, parallel
        self._channels = syntax.reasoning.channels

    def response_format(self) -> dict[str, Any]:
        lark, tags, opening = self._lark, self._syntax.reasoning, self._syntax.opening
        if channels := self._channels:
            rest, opener = self._messages(), lark.fixed(tags.open)
            thought = lark.text_through(tags.close, [channels.start, *channels.ends])
            after_thought = f"{thought} {lark.fixed(channels.start)} {rest}"
        else:
            rest, opener = self._body(), lark.fixed("{}" + tags.open)
            after_thought = f"{lark.text_through(tags.close)} {lark.fixed('{}')} {rest}"
        if opening is Opening.THINKING:
            return lark.response_format(after_thought)
        if opening is Opening.FRESH and self._may_reason:
            return lark.response_format(f"{opener} {after_thought} | {rest}")
        return lark.response_format(rest)

    def _body(self) -> str:
        """What follows the reasoning, in a format without channels."""
        lark, syntax = self._lark, self._syntax
        answers = [lark.part(self._answer, "response_format")] if self._answer else []
        if not syntax.tools:
            return answers[0]
        call = syntax.calls[0]
        after_opener = self._block(call, list(syntax.tools.values()))
        if call.is_whole_answer:
            calls = f"({lark.fixed(call.begin)})? {after_opener}" if call.begin else after_opener
        else:
            calls = f"{lark.fixed('{}' + call.opener)} {after_opener}"
        repeats = self._parallel and call.separator is None and not call.is_whole_answer
        if self._is_forced or answers:
            return lark.rule(f"({calls})+" if repeats else calls, *([] if self._is_forced else answers))
        openers = {variant.opener for variant in syntax.calls}
        if call.is_whole_answer:  # an answer that starts with a brace has to be a call
            return lark.rule(calls, lark.text({*openers, syntax.reasoning.open}, r"\s*[^\s{](?s:.*)", False))
        once = f"{lark.text_through(call.opener, openers)} {after_opener}"
        return lark.rule(f"({once}){'*' if self._parallel else '?'} {lark.text(openers)}")

    def _messages(self) -> str:
        """What follows the reasoning, in a format with channels."""
        lark, syntax, channels = self._lark, self._syntax, self._channels
        assert channels is not None
        if self._answer:
            answer = lark.part(self._answer, "response_format")
        else:
            openers = [call.opener for call in syntax.calls if call.opener]
            answer = lark.text([channels.start, channels.body, *channels.ends, *openers])
        if syntax.opening is Opening.ANSWERING and not self._is_forced:
            return answer
        alternatives = [] if self._is_forced else [f"{lark.fixed(channels.answer)} {answer}"]
        calls = []
        for tool in syntax.tools.values():
            header = lark.rule(*(lark.fixed(header, name=tool.name) for header in channels.calls))
            calls.append(f"{header} {lark.fixed(syntax.calls[0].opener)} {self._block(syntax.calls[0], [tool])}")
        if calls:
            call, between = lark.rule(*calls), lark.fixed(syntax.reasoning.close + channels.start)
            several = f"{call} ({between} {call})*" if self._parallel else call
            alternatives.append(f"{between} {several}" if syntax.opening is Opening.ANSWERING else several)
        return lark.rule(*alternatives)

    def _block(self, call: CallFormat, tools: list[Tool]) -> str:
        """A block of calls, less its opener."""
        lark = self._lark
        one = lark.rule(*(f"{self._call(call, tool)} {lark.fixed(call.tail)}" for tool in tools))
        more = f"({lark.fixed(call.separator)} {one})*" if self._parallel and call.separator else ""
        end = call.end.removeprefix("{}").lstrip()  # the space before it may also be the separator
        space = lark.fixed("{}") if end != call.end else ""
        return lark.rule(f"{lark.fixed(call.begin.removeprefix(call.opener))} {one} {more} {space} {lark.fixed(end)}")

    def _call(self, call: CallFormat, tool: Tool) -> str:
        if call.head is None:
            return self._json(tool, _envelope(call, tool, tool.schema), _envelope(call, tool, {"type": "object"}))
        head = self._lark.fixed(call.head, name=tool.name)
        if call.members is None:
            return f"{head} {self._json(tool, tool.schema, {'type': 'object'})}"
        return f"{head} {self._members(call.members, tool)}"

    def _json(self, tool: Tool, schema: Any, fallback: Schema) -> str:
        if not isinstance(schema, Mapping):
            if tool.is_strict and schema is not True:
                raise ValueError(f"the tool {tool.name!r} has a parameter whose schema is {checks.show(schema)}")
            schema = {}
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        options = {} if tool.is_strict else {"fallback": fallback}
        return self._lark.part(response_format, f"the schema of the tool {tool.name!r}", **options)

    def _members(self, members: Members, tool: Tool) -> str:
        lark = self._lark
        if tool.is_strict and (unknown := sorted(tool.root.keys() - _OBJECT_KEYWORDS)):
            raise ValueError(
                f"the tool {tool.name!r} is strict, but this model's form of call cannot enforce {unknown[0]!r} "
                "on the arguments as a whole"
            )
        separator = lark.fixed(members.separator)
        first = later = ""  # the arguments from some key on: when none came before, and when one did
        if not tool.parameters and tool.root.get("additionalProperties") is not False and not tool.is_strict:
            free = self._member(members, tool, None)
            first = f"({free} ({separator} {free})*)?"
        keys = sorted(tool.parameters, key=str.lower) if members.sorts_keys else list(tool.parameters)
        for key in reversed([key for key in keys if tool.parameters[key] is not False]):
            member, is_optional = self._member(members, tool, key), key not in tool.required
            first = lark.rule(f"{member} {later}", *([first] if is_optional else []))
            later = lark.rule(f"{separator} {member} {later}", *([later] if is_optional else []))
        return f"{lark.fixed(members.begin)} {first} {lark.fixed(members.end)}"

    def _member(self, members: Members, tool: Tool, key: str | None) -> str:
        """One argument. Its value is raw text where the format has that and the schema allows, and else JSON."""
        lark = self._lark
        named = {} if key is None else {"key": key}
        text = Text(None, False) if key is None else tool.text(key)
        as_json = lark.fixed(members.key.rstrip(), string="false", **named)
        space = "{}" if members.key.endswith("\n") else ""
        if text is None or not (members.value_end or members.quote):
            value = self._json(tool, {} if key is None else _parameter_schema(tool, key), {})
            return lark.rule(f"{as_json} {lark.fixed(space)} {value} {lark.fixed(members.value_end)}")
        closer = members.quote or members.value_end.strip()
        if text.choices is None:
            values = [f"{lark.text_through(closer, with_tokens=False)} {lark.fixed('{}' * bool(members.value_end))}"]
        else:
            pattern = members.key[len(members.key.rstrip()) :].replace("\n", "{newline}") + "{choice}"
            pattern += members.quote or re.sub("^\n", "{newline}", members.value_end)
            values = [lark.fixed(pattern, choice=choice, newline="\n") for choice in text.choices]
        as_text = lark.fixed(members.key.rstrip(), string="true", **named)
        nulls = [f"{as_json} {lark.fixed(f'{space}null{members.value_end}')}"] if text.is_nullable else []
        return lark.rule(f"{as_text} {lark.fixed(members.quote)} {lark.rule(*values)}", *nulls)


def call_schema(parameters_by_name: Mapping[str, Schema | None]) -> dict[str, Any]:
    """The JSON schema of one bare call to any of these tools."""
    calls = []
    for index, (name, parameters) in enumerate(parameters_by_name.items()):
        tool = Tool(name, {"type": "object", **(parameters or {"additionalProperties": False})}, is_strict=True)
        calls.append(_moved(_envelope(BARE_JSON, tool, tool.schema), f"#/anyOf/{index}"))
    return {"anyOf": calls}


def _envelope(call: CallFormat, tool: Tool, arguments: Schema) -> Schema:
    """The schema of a call that is one JSON object."""
    required = {"name": {"const": tool.name}, call.arguments_key: {"$ref": "#/$defs/tool"}}
    optional = {"id": {"type": "string", "pattern": f"^{_PLACEHOLDERS['{id}']}$"}} if call.has_id else {}
    schema = {"type": "object", "properties": required | optional, "required": [*required]}
    return schema | {"additionalProperties": False} | _as_definition(arguments)


def _parameter_schema(tool: Tool, key: str) -> Any:
    schema = tool.parameters[key]
    if not isinstance(schema, Mapping):
        return schema
    if '"$ref"' not in json.dumps(schema, default=str):
        return {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}
    return {**_moved(schema), **_as_definition(tool.schema)}


def _as_definition(schema: Schema) -> dict[str, Any]:
    return {"$defs": {"tool": _moved({key: value for key, value in schema.items() if key not in ("$id", "$schema")})}}


def _moved(schema: Any, place: str = "#/$defs/tool") -> Any:
    """A schema whose references still hold when its root stands at `place` in another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved
