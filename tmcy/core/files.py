"""Reads text and JSON as people save them: UTF-8, UTF-16 or UTF-32, with any line endings.

Whatever cannot be read raises ValueError, naming the file and the line.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

_UNDECODED = re.compile("[\ud800-\udfff\0]")  # what the error handlers below leave for bad bytes


def lines_of(stream: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    """Each line's number and text, without its ending. It reads no further than it is asked."""
    encoding = json.detect_encoding(stream.peek(4)[:4])  # by byte order mark, else by where the zeros fall
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(stream, encoding, errors)
    number = 0
    try:
        for number, line in enumerate(text, 1):
            if _UNDECODED.search(line):
                raise ValueError(f"{name}, line {number}: this is not {_label(encoding)} text; save the file as UTF-8")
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
    value = parse_json(read_text(path), os.fspath(path))
    if not isinstance(value, dict):
        raise ValueError(f"{os.fspath(path)}, line 1: expected a JSON object, in braces")
    return value


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """The value of JSON text that starts on line `first_line` of the file called `name`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{name}, line {line}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{name}, line {first_line}: the JSON is nested too deeply") from None


def _label(encoding: str) -> str:
    return "-".join(encoding.upper().split("-")[:2])
