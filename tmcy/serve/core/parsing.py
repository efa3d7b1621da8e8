"""From a request's bytes to its `Body`, in time and memory that are bounded whatever the bytes are.

A call into C keeps the GIL until it returns, and every stream waits meanwhile. So no single call here
is given much to do.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.schema import Body
from tmcy.serve.settings import MAX_NESTING, MAX_VALUES

B = TypeVar("B", bound=Body)

LARGE_BODY = 2**18
"""Parsing fewer bytes than this takes a few milliseconds at most."""

_SLICE = 2**16
_MAX_DIGITS = 400  # converting an integer takes quadratic time
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@dataclass
class Outline:
    """What JSON text will cost to parse. `objects` counts its strings, arrays and objects."""

    depth: int = 0
    objects: int = 0
    commas: int = 0


def parse(content: bytes, kind: type[B]) -> B:
    """Raises an ApiError that names the fault and its place."""
    size = outline(content)
    if size.depth > MAX_NESTING:
        raise ApiError(400, f"the request is nested {size.depth} levels deep, and the limit is {MAX_NESTING}")
    _check_values(size.objects)
    data = _load(content)
    try:
        body = kind.model_validate(data)
    except ValidationError as error:
        raise _explain(error, data) from None
    _check_values(size.commas - body.count_ids())
    return body


def outline(content: bytes, step: int = _SLICE) -> Outline:
    """Measures JSON text in linear time, without recursion, `step` bytes at a time."""
    size, depth, quotes, escape = Outline(), 0, 0, b""
    for start in range(0, len(content), step):
        text = (escape + content[start : start + step]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.split(b'"')
        outside = b"".join(between_quotes[quotes % 2 :: 2])
        quotes += len(between_quotes) - 1
        if brackets := outside.translate(_BRACKET_STEPS, _NOT_BRACKETS):
            depths = depth + np.frombuffer(brackets, np.int8).cumsum(dtype=np.int32)
            depth, size.depth = int(depths[-1]), max(size.depth, int(depths.max()))
        size.objects += brackets.count(1)
        size.commas += outside.count(b",")
    size.objects += quotes // 2
    return size


def _check_values(count: int) -> None:
    if count > MAX_VALUES:
        message = f"the request holds {count} JSON keys and values besides token ids, and the limit is {MAX_VALUES}"
        raise ApiError(400, message)


def _load(content: bytes) -> Any:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 may pass for UTF-8 with zeros in it
        raise ApiError(400, "the request is not UTF-8 text")
    try:
        if len(content) < LARGE_BODY:
            return json.loads(text)
        # Calling Python for each number and object is slower, but lets other threads take the GIL.
        return json.loads(text, parse_int=_integer, parse_float=lambda it: float(it), object_hook=lambda it: it)
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the request is not valid JSON: character {error.pos}: {error.msg}") from None
    except ValueError:
        raise ApiError(400, f"the request holds an integer of more than {_MAX_DIGITS} digits") from None


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError
    return int(digits)


def _explain(error: ValidationError, data: Any) -> ApiError:
    """One of the validator's complaints, as a sentence. Of a union's branches, the one that got furthest speaks."""
    complaints = [(_place(each, data), each) for each in error.errors(include_url=False, include_input=False)]
    in_first_field = [(place, each) for place, each in complaints if place[:1] == complaints[0][0][:1]]
    place, complaint = max(in_first_field, key=lambda pair: [step if type(step) is int else 0 for step in pair[0]])
    message = complaint["msg"]
    param = ".".join(map(str, place)) or None
    if complaint["type"] == "unknown_field":
        return ApiError(400, message, param=param)
    if complaint["type"] == "union_tag_invalid":
        message = f"the type must be one of {complaint['ctx']['expected_tags']}, not {complaint['ctx']['tag'][:40]!r}"
    return ApiError(400, f"{param or 'the request'}: {message}", param=param)


def _place(complaint: Any, data: Any) -> list[str | int]:
    """The keys and indices that lead to the fault. The validator also lists the branches of unions that it took."""
    steps, place = complaint["loc"], []
    for number, step in enumerate(steps, 1):
        is_last = number == len(steps)
        is_key = isinstance(data, dict) and step in data and (is_last or step != data.get("type"))
        if is_key or isinstance(data, list) and type(step) is int:
            data = data[step]
        elif not (is_last and complaint["type"] == "missing"):
            continue
        place.append(step)
    last = complaint.get("ctx", {}).get("step")  # our own validators check a whole list or object, and say where
    return place if last is None else [*place, last]
