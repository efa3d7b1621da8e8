"""Checks on the values of configuration fields. Each returns a plain value or raises ValueError naming the field."""

from __future__ import annotations

import difflib
import math
import numbers
import os
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

INT32_MAX = 2**31 - 1


def show(value: object) -> str:
    """A repr short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def integer(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    if type(value) is not int:
        is_whole = isinstance(value, float) and value.is_integer()  # as a table with gaps exports its integers
        if isinstance(value, bool) or not (is_whole or isinstance(value, numbers.Integral)):
            raise ValueError(f"{name} must be an integer, not {show(value)}")
        value = int(value)
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {show(value)}")
    if value > high:
        raise ValueError(f"{name} must be at most {high}, not {show(value)}")
    return value


def number(name: str, value: Any, low: float, high: float) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError(f"{name} must be a number, not {show(value)}")
        try:
            value = float(value)
        except OverflowError:
            value = math.inf
    if not low <= value <= high:  # NaN fails both comparisons
        raise ValueError(f"{name} must be between {low:g} and {high:g}, not {show(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, (numbers.Integral, np.bool_)) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{name} must be true or false, not {show(value)}")


def name(what: str, value: Any) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError(f"{what} must be a printable string that is not empty, not {show(value)}")
    return value


def choice(name: str, value: T, allowed: Collection[T]) -> T:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {show(value)}")
    return value


def known_keys(what: str, keys: Iterable[object], known: Collection[str]) -> None:
    """Refuses the first unknown key, and suggests the name that was probably meant."""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower().replace("-", "_"), known, n=1, cutoff=0.5)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else f"; the known ones are {', '.join(known)}"
            raise ValueError(f"unknown {what} {show(key)}{hint}")


def same_process(pid: int, call: str) -> None:
    """Raises RuntimeError in a child that was forked from the process `pid`."""
    if os.getpid() != pid:
        raise RuntimeError(
            f"{call} was called in a forked child, which has none of the engine's threads; "
            "open an engine in the child, started with multiprocessing's 'spawn' method"
        )
