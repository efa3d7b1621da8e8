"""Reads a call's arguments in any format's syntax, and writes them as JSON as they arrive."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from tmcy.text.parsing.formats import SPACES, Members, pieces
from tmcy.text.parsing.reader import Malformed, Reader, Reading, Sink
from tmcy.text.parsing.tools import Tool, json_type

MAX_DEPTH = 64

_LONGEST_SCALAR = 64
"""Raw text that goes on for longer is no number, boolean or null."""

_WORD = re.compile(r"[\w.:/@+-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:=,{}\[\]()<"'\n]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]{4}")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def read_pattern(reader: Reader, pattern: str, or_end: bool = False) -> Reading[dict[str, str]]:
    """Takes the text of a pattern, and returns what stood for each placeholder."""
    found, parts = {}, [piece for piece in pieces(pattern) if piece not in SPACES]
    for index, piece in enumerate(parts):
        if piece == "{key}":
            key: list[str] = []
            yield from reader.until((parts[index + 1], "\n"), key.append)
            found["key"] = "".join(key).strip()
        elif piece in ("{name}", "{id}", "{string}"):
            yield from reader.space()
            found[piece[1:-1]] = yield from reader.run(_WORD)
        else:
            yield from reader.expect(piece, or_end)
    return found


class ValueReader:
    """Reads JSON, and what models write for it: Python's quotes and constants, bare keys, and raw newlines.

    `raw_quote` stands around strings that have no escapes.
    """

    def __init__(self, reader: Reader, raw_quote: str = "") -> None:
        self._reader, self._raw_quote = reader, raw_quote

    def value(self, write: Sink, depth: int = 0) -> Reading[None]:
        reader = self._reader
        yield from reader.space()
        if (first := (yield from reader.peek())) in ("{", "["):
            yield from self._container(first, write, depth)
        elif not (yield from self._string(write)):
            word = yield from reader.run(_SCALAR)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise Malformed
            write(_CONSTANTS.get(word, word))

    def object(self, write: Sink) -> Reading[None]:
        yield from self._reader.space()
        if (yield from self._reader.peek()) != "{":
            raise Malformed
        yield from self.value(write)

    def key(self) -> Reading[str]:
        yield from self._reader.space()
        quoted: list[str] = []
        if (yield from self._string(quoted.append)):
            return json.loads("".join(quoted)).encode(errors="replace").decode()  # without lone surrogates
        if bare := (yield from self._reader.run(_BARE_KEY)).strip():
            return bare
        raise Malformed

    def has_item(self, count: int, separator: str, end: str) -> Reading[bool]:
        """Takes the separator before another item, or the end of a list that has had `count` of them."""
        reader = self._reader
        yield from reader.space()
        if count and separator and not (yield from reader.sees(end)):
            yield from reader.expect(separator)
            yield from reader.space()
        return not (yield from reader.accept(end))

    def _container(self, bracket: str, write: Sink, depth: int) -> Reading[None]:
        if depth == MAX_DEPTH:
            raise Malformed
        write(self._reader.skip(1))
        count, end = 0, "}" if bracket == "{" else "]"
        while (yield from self.has_item(count, ",", end)):
            key = None
            if bracket == "{":
                key = yield from self.key()
                yield from self._reader.expect(":")
            write(_lead(count, key))
            yield from self.value(write, depth + 1)
            count += 1
        write(end)

    def _string(self, write: Sink) -> Reading[bool]:
        """Takes a string if one is next."""
        reader = self._reader
        for quote in filter(None, ('"', "'", self._raw_quote)):
            if (yield from reader.accept(quote)):
                break
        else:
            return False
        write('"')
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")
        while (yield from reader.until(stops, lambda text: write(_escaped(text)))) == "\\":
            write((yield from self._escape()))
        yield from reader.expect(quote)
        write('"')
        return True

    def _escape(self) -> Reading[str]:
        """An escape that JSON lacks, such as a regular expression's, keeps its backslash."""
        reader = self._reader
        letter = (yield from reader.peek(2))[1:]
        if letter and letter in '"\\/bfnrt':
            return reader.skip(2)
        if letter == "'":
            return reader.skip(2)[1]
        if letter == "u" and _HEX.fullmatch((yield from reader.peek(6))[2:]):
            return reader.skip(6)
        return _escaped(reader.skip(1))


class MembersReader:
    """Reads the arguments of one call that are written one by one.

    With `is_guided`, a grammar has made the model write JSON wherever raw text could not be checked.
    """

    def __init__(self, reader: Reader, members: Members, tool: Tool, is_guided: bool, write: Sink) -> None:
        self._reader, self._members, self._tool, self._is_guided, self._write = reader, members, tool, is_guided, write
        self._values = ValueReader(reader, members.quote)

    def read(self) -> Reading[None]:
        reader, members, count = self._reader, self._members, 0
        yield from read_pattern(reader, members.begin)
        self._write("{")
        while (yield from self._values.has_item(count, members.separator.strip(), members.end)):
            if members.value_end:
                found = yield from read_pattern(reader, members.key)
                self._write(_lead(count, found["key"]))
                yield from self._tagged_value(found["key"], found.get("string"))
            else:
                key = yield from self._values.key()
                yield from read_pattern(reader, members.key.removeprefix("{key}"))
                self._write(_lead(count, key))
                yield from self._values.value(self._write)
            count += 1
        self._write("}")

    def _tagged_value(self, key: str, is_string: str | None) -> Reading[None]:
        reader, tool = self._reader, self._tool
        types = {"string"} if is_string == "true" else tool.types(key)
        if self._members.key.endswith("\n"):
            yield from reader.accept("\n")
        if is_string is not None:
            is_json = is_string == "false"
        elif self._is_guided and key in tool.parameters:
            is_json = tool.text(key) is None
        elif is_json := bool(types) and "string" not in types:
            yield from reader.space()
            is_json = (yield from reader.peek()) in ("{", "[")
        if is_json:
            yield from self._values.value(self._write)
            yield from read_pattern(reader, self._members.value_end)
        else:
            value = _RawValue(types, self._write)
            yield from self._raw_text(value.add)
            value.finish()

    def _raw_text(self, sink: Sink) -> Reading[None]:
        """A closing tag is part of the text unless another argument or the call's end follows it."""
        reader, members = self._reader, self._members
        closers = tuple({members.value_end.rstrip(), members.value_end.strip()})
        while closer := (yield from reader.until(closers, sink)):
            passed = reader.skip(len(closer)) + (yield from reader.space())
            for following in (pieces(members.key)[0], members.end):
                if (yield from reader.sees(following)):
                    return
            sink(passed)
        raise Malformed


class _RawValue:
    """Writes raw text as the type that the schema asks for, or else as a string."""

    def __init__(self, types: set[str], write: Sink) -> None:
        self._types, self._write = types, write
        self._held: list[str] | None = []  # None once the text is known to be a string
        self._size = 0
        self._may_be_container = not types or bool(types & {"object", "array"})

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(_escaped(text))
            return
        self._held.append(text)
        self._size += len(text)
        if self._size > _LONGEST_SCALAR and not (self._may_be_container and self._held[0][0] in "{["):
            self._write('"' + _escaped("".join(self._held)))
            self._held = None

    def finish(self) -> None:
        if self._held is None:
            self._write('"')
            return
        text = "".join(self._held)
        self._write(next(self._typed(text.strip()), None) or f'"{_escaped(text)}"')

    def _typed(self, text: str) -> Iterator[str]:
        """The text as JSON, if it is a value of an allowed type other than string."""
        text = _CONSTANTS.get(text, text)
        try:
            kind = json_type(json.loads(text, parse_constant=int))  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            return
        kinds = {"integer", "number"} if kind in ("integer", "number") else {kind}
        if kind != "string" and (not self._types or self._types & kinds):
            yield text


def _lead(count: int, key: str | None) -> str:
    """What comes before a value in JSON."""
    return (", " if count else "") + ("" if key is None else f'"{_escaped(key)}": ')


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
