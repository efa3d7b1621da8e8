"""Reads text and JSON in UTF-8, or UTF-16 or UTF-32 with a byte order mark, with any line endings.

Whatever cannot be read raises ValueError, naming the file and the line.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_UNDECODED = re.compile("[\ud800-\udfff\0]")  # what the error handlers below leave for bad bytes


def lines_of(stream: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    """Each line's number and text, without its ending. It reads no further than it is asked."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(stream, encoding, errors)
    number = 0
    try:
        for number, line in enumerate(text, 1):
            if _UNDECODED.search(line):
                what = "has a NUL character, so it is not" if "\0" in line else "is not"
                raise ValueError(f"{name}, line {number}: this {what} {_label(encoding)} text; save the file as UTF-8")
            # Joined files have a byte order mark further down, and DOS ends a file with Ctrl-Z.
            yield number, line.removeprefix("\ufeff").rstrip("\n\x1a")
    except UnicodeError:
        raise ValueError(f"{name}, after line {number}: the {_label(encoding)} text is damaged or cut short") from None
    finally:
        if not stream.closed:
            text.detach()  # the stream is the caller's to close


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text, with plain newlines between its lines and none at the end."""
    with open(path, "rb") as stream:
        return "\n".join(line for _, line in lines_of(stream, os.fspath(path)))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object that a file holds."""
    return _parse_object(read_text(path), os.fspath(path))


def read_settings(path: str | os.PathLike[str], build: Callable[[dict[str, Any]], T]) -> T:
    """`build` of a file's JSON object. A complaint gains the file's name, and the line of the key it is about."""
    text, name = read_text(path), os.fspath(path)
    values = _parse_object(text, name)
    try:
        return build(values)
    except ValueError as error:
        key = next((word for word in re.findall(r"[\w-]+", str(error)) if word in values), None)
        start = text.find(f'"{key}"')
        line = text.count("\n", 0, max(start, 0)) + 1
        raise ValueError(f"{name}, line {line}: {error}" if start >= 0 else f"{name}: {error}") from None


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """The value of JSON text that starts on line `first_line` of the file called `name`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{name}, line {line}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{name}, line {first_line}: the JSON is nested too deeply") from None


def _parse_object(text: str, name: str) -> dict[str, Any]:
    value = parse_json(text, name)
    if not isinstance(value, dict):
        raise ValueError(f"{name}, line 1: expected a JSON object, in braces")
    return value


def _label(encoding: str) -> str:
    return "-".join(encoding.upper().split("-")[:2])
