"""Reading a checkpoint's JSON files, with errors that name the file and the field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tmcy.core import files
from tmcy.core.checks import show


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or of a kind that tmcy cannot run."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """Text from a checkpoint, with what would control a terminal spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return files.read_json(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(str(error)) from None


def listing(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    return printable(", ".join(names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")


class Fields:
    """Typed access to a JSON object. A null counts as absent, and a field with no default is required."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        self.consulted: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.consulted.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._required(key, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum or value != int(value):
            raise self.error(f"{key} must be an integer from {minimum} to {maximum:,}, not {show(value)}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not 1e-15 <= value <= 1e15:
            raise self.error(f"{key} must be a positive number from 1e-15 to 1e15, not {show(value)}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.error(f"{key} must be true or false, not {show(value)}")
        return bool(value)

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(f"{key} must be an object, not {show(value)}")
        return dict(value)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {problem}")

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"{key} is missing")
        return value
