"""Splits an answer into reasoning, content and tool calls, in time linear in its length."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from tmcy.text.parsing.arguments import MembersReader, ValueReader, read_pattern
from tmcy.text.parsing.deltas import CallArguments, CallStart, Content, Delta, Reasoning
from tmcy.text.parsing.formats import CallFormat, Channels, Opening, ReasoningFormat, pieces
from tmcy.text.parsing.reader import Malformed, Reader, Reading
from tmcy.text.parsing.tools import Tool

_SLICE = 4096  # bounds what going back to a call's start copies


@dataclass(frozen=True)
class Syntax:
    """What to look for in one request's answers.

    Attributes:
        calls: The variants of the call format.
        tools: Those that may be called. Without any, calls are not looked for.
        parallel: If not, calls after the first are dropped.
        is_guided: A grammar shapes the calls.
        held_arguments: A call is held back, and can still become text, until it is whole or its arguments
            pass this length.
    """

    reasoning: ReasoningFormat
    opening: Opening
    splits_reasoning: bool
    calls: tuple[CallFormat, ...] = ()
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True
    is_guided: bool = False
    held_arguments: float = 80

    @property
    def is_plain(self) -> bool:
        """The whole answer is content."""
        return not (self.tools or self.splits_reasoning)


class _Output:
    """Collects deltas, and holds back white space and calls until it is clear what they are."""

    def __init__(self, syntax: Syntax, new_id: Callable[[], str]) -> None:
        self._syntax, self._new_id = syntax, new_id
        self._deltas: list[Delta] = []
        self._space: list[str] = []
        self._strips = False  # white space at the start of the next text is dropped
        self._held: list[str | Tool] = []  # each call's tool, and then its arguments
        self._held_size = 0
        self.calls = 0
        self.has_content = False

    def take(self) -> list[Delta]:
        """What is new, with neighbours of one kind joined."""
        deltas, self._deltas = self._deltas, []
        joined: list[Delta] = []
        for _, group in groupby(deltas, type):
            run: list[Any] = list(group)
            if len(run) == 1 or isinstance(run[0], CallStart):
                joined += run
            else:
                joined.append(replace(run[0], text="".join(delta.text for delta in run)))
        return joined

    def text(self, kind: type[Content | Reasoning], text: str) -> None:
        if self._strips:
            text = text.lstrip()
        if body := text.rstrip():
            self._deltas.append(kind("".join(self._space) + body))
            self._space.clear()
            self._strips = False
            self.has_content |= kind is Content
        self._space.append(text[len(body) :])

    def drop_space(self) -> None:
        """Drops the white space on both sides of this point."""
        self._space.clear()
        self._strips = True

    def finish(self) -> None:
        if (space := "".join(self._space)) and not self.calls:
            self._deltas.append(Content(space))

    def hold(self, part: str | Tool) -> bool:
        """Holds the start of a call, or some of its arguments. Says whether it is time to release them."""
        self._held.append(part)
        self._held_size += len(part) if isinstance(part, str) else 0
        return self._held_size > self._syntax.held_arguments

    def release(self) -> None:
        self._space.clear()
        for part in self._held:
            self.calls += isinstance(part, Tool)
            if self.calls > 1 and not self._syntax.parallel:
                continue
            if isinstance(part, Tool):
                self._deltas.append(CallStart(self.calls - 1, self._new_id(), part.name))
            elif part:
                self._deltas.append(CallArguments(self.calls - 1, part))
        self._held.clear()

    def discard(self) -> None:
        """Forgets what is held. The next call is held back afresh."""
        self._held.clear()
        self._held_size = 0


class AnswerParser:
    """Parses one answer. What it gives in all never depends on where the pieces end.

    Reasoning is never searched for calls. What looks like a call but is not one, by its syntax or its
    name, is content. White space around reasoning and before a call is dropped.
    """

    def __init__(self, syntax: Syntax, new_id: Callable[[], str]) -> None:
        self._syntax = syntax
        self._reader, self._output = Reader(), _Output(syntax, new_id)
        self._content = partial(self._output.text, Content)
        self._calls = syntax.calls if syntax.tools else ()
        channels = syntax.reasoning.channels
        self._steps = self._messages(channels) if channels else self._answer()

    def push(self, text: str) -> list[Delta]:
        if self._syntax.is_plain:
            return [Content(text)] if text else []
        for start in range(0, len(text), _SLICE):
            self._reader.feed(text[start : start + _SLICE])
            next(self._steps)
        return self._output.take()

    def finish(self) -> list[Delta]:
        """What was held back. Call it once, at the answer's end."""
        self._reader.end()
        next(self._steps, None)
        self._output.finish()
        return self._output.take()

    def _answer(self) -> Reading[None]:
        syntax, reader = self._syntax, self._reader
        self._content((yield from reader.space()))
        if syntax.opening is Opening.THINKING or (yield from reader.sees(syntax.reasoning.open)):
            yield from self._reasoning()
            self._content((yield from reader.space()))
        if whole := [call for call in self._calls if call.is_whole_answer]:
            yield from self._try_calls(whole)
        wrappers = syntax.reasoning.wrappers if syntax.splits_reasoning else ()
        while marker := (yield from self._prose((syntax.reasoning.open, *wrappers))):
            if marker in wrappers:
                reader.skip(len(marker))
            else:
                yield from self._reasoning()

    def _reasoning(self) -> Reading[None]:
        """Once there has been content, the tags may be mere mentions, and so what they hold stays content."""
        reader, output, tags = self._reader, self._output, self._syntax.reasoning
        is_split = self._syntax.splits_reasoning and not output.has_content
        on_tag = (lambda _: output.drop_space()) if is_split else self._content
        on_tag(tags.open if (yield from reader.accept(tags.open)) else "")
        close = yield from reader.until((tags.close,), partial(output.text, Reasoning if is_split else Content))
        on_tag(reader.skip(len(close or "")))

    def _messages(self, channels: Channels) -> Reading[None]:
        reader, output, opening = self._reader, self._output, self._syntax.opening
        stops = (*channels.ends, channels.start)
        header = self._syntax.reasoning.open.removesuffix(channels.body) if opening is Opening.THINKING else ""
        while (yield from reader.peek()):
            if opening is Opening.FRESH:
                header = yield from self._header(channels)
            opening = Opening.FRESH
            recipient = re.search(channels.recipient, header)
            tool = self._syntax.tools.get(recipient[1]) if recipient else None
            if tool and (unnamed := [call for call in self._calls if call.head == ""]):
                yield from self._try_calls(unnamed, tool)
            if tool is None and re.search(channels.thinking, header):
                output.drop_space()
                end = yield from reader.until(stops, partial(output.text, Reasoning))
                output.drop_space()
            else:
                end = yield from self._prose(stops)
            reader.skip(len(end or ""))

    def _header(self, channels: Channels) -> Reading[str]:
        """A message's header, or nothing if the model wrote none."""
        reader = self._reader
        yield from reader.space()
        yield from reader.accept(channels.start)
        yield from reader.space()
        header: list[str] = []
        if (yield from reader.sees("<|")) or (yield from reader.sees("to=")):
            yield from reader.until((channels.body,), header.append)
            yield from reader.accept(channels.body)
        return "".join(header)

    def _prose(self, stops: tuple[str, ...]) -> Reading[str | None]:
        """Reads content and calls up to one of `stops`, which it returns."""
        tagged = [call for call in self._calls if call.opener and not call.is_whole_answer]
        markers = (*stops, *(call.opener for call in tagged))
        while (marker := (yield from self._reader.until(markers, self._content))) and marker not in stops:
            yield from self._try_calls([call for call in tagged if call.opener == marker])
        return marker

    def _try_calls(self, variants: list[CallFormat], addressee: Tool | None = None) -> Reading[None]:
        """Reads a block of calls in the first variant that fits. If none does, the text that was read is content."""
        reader, output = self._reader, self._output
        furthest, earlier_calls = 0, output.calls
        for variant in variants:
            output.discard()
            reader.record()
            try:
                yield from self._block(variant, addressee)
            except Malformed:
                read = reader.stop_recording()
                if output.calls > earlier_calls:  # what has been given cannot be taken back
                    self._content(read if (yield from reader.peek()) else "")
                    return
                reader.unread(read)
                furthest = max(furthest, len(read))
            else:
                self._release()
                reader.stop_recording()
                return
        self._content(reader.skip(furthest))

    def _block(self, call: CallFormat, addressee: Tool | None) -> Reading[None]:
        reader = self._reader
        if call.is_whole_answer:
            yield from reader.accept(call.begin)
        else:
            yield from read_pattern(reader, call.begin)
        yield from self._call(call, addressee)
        while (yield from self._has_another(call)):
            if not call.is_whole_answer:
                self._release()
                self._output.discard()
            yield from self._call(call, addressee)
        yield from read_pattern(reader, call.end, or_end=True)
        if call.is_whole_answer:
            yield from reader.space()
            if (yield from reader.peek()):
                raise Malformed

    def _has_another(self, call: CallFormat) -> Reading[bool]:
        if call.separator is None:
            return False
        reader = self._reader
        yield from reader.space()
        if separator := call.separator.replace("{}", "").strip():
            if not (yield from reader.accept(separator)):
                return False
            yield from reader.space()
        end = pieces(call.end.replace("{}", "").strip())[:1]
        return bool((yield from reader.peek())) and not (end and (yield from reader.sees(end[0])))

    def _call(self, call: CallFormat, addressee: Tool | None) -> Reading[None]:
        reader = self._reader
        if call.head is None:
            yield from self._json_call()
        else:
            found = yield from read_pattern(reader, call.head)
            tool = self._start_call(addressee.name if addressee else found["name"])
            if call.members is None:
                yield from ValueReader(reader).object(self._write)
            else:
                yield from MembersReader(reader, call.members, tool, self._syntax.is_guided, self._write).read()
        yield from read_pattern(reader, call.tail, or_end=True)

    def _json_call(self) -> Reading[None]:
        """Reads {"name": ..., "arguments": {...}}, in either order and with any other keys."""
        reader, values = self._reader, ValueReader(self._reader)
        tool, has_arguments, count = None, False, 0
        early: list[str] = []  # arguments that came before the name
        yield from reader.expect("{")
        while (yield from values.has_item(count, ",", "}")):
            key = yield from values.key()
            yield from reader.expect(":")
            if key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from values.object(self._write if tool else early.append)
            else:
                value: list[str] = []
                yield from values.value(value.append)
                if key == "name" and tool is None:
                    tool = self._start_call(json.loads("".join(value)) if value[0] == '"' else "")
            count += 1
        if tool is None:
            raise Malformed
        self._write("".join(early) if has_arguments else "{}")

    def _start_call(self, name: str) -> Tool:
        if (tool := self._syntax.tools.get(name)) is None:
            raise Malformed
        self._output.hold(tool)
        return tool

    def _write(self, arguments: str) -> None:
        if self._output.hold(arguments):
            self._release()

    def _release(self) -> None:
        self._output.release()
        self._reader.record()
