"""Reads text that is still arriving.

Each reading method is a generator that pauses while the text so far does not settle its result. So a
parser is written as if it had the whole text, and cannot depend on where the pieces end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from tmcy.text.streaming import opening

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what was expected."""


class Reader:
    """It keeps only the text that is unread, and what has been read while it is recording."""

    def __init__(self) -> None:
        self._text, self._position = "", 0
        self._ended = False
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def end(self) -> None:
        self._ended = True

    def record(self) -> None:
        """Starts a new recording."""
        self._recorded = []

    def stop_recording(self) -> str:
        recorded, self._recorded = "".join(self._recorded or ()), None
        return recorded

    def unread(self, text: str) -> None:
        self._text, self._position = text + self._text[self._position :], 0

    def skip(self, count: int) -> str:
        """Takes characters that are known to have arrived."""
        taken = self._text[self._position : self._position + count]
        self._position += len(taken)
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, or fewer at the end."""
        while len(self._text) - self._position < count and not self._ended:
            yield
        return self._text[self._position : self._position + count]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def accept(self, literal: str) -> Reading[bool]:
        """Takes `literal` if it is next."""
        if found := (yield from self.sees(literal)):
            self.skip(len(literal))
        return found

    def expect(self, literal: str, or_end: bool = False) -> Reading[None]:
        """Takes `literal`, after any white space. With `or_end`, the text may end before it is complete."""
        yield from self.space()
        if not (yield from self.accept(literal)):
            rest = self._text[self._position : self._position + len(literal)]
            if not (or_end and literal.startswith(rest)):
                raise Malformed
            self.skip(len(rest))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes what a pattern of the form `[...]*` matches."""
        taken = []
        while True:
            found = characters.match(self._text, self._position)
            assert found is not None
            taken.append(self.skip(len(found[0])))
            if self._position < len(self._text) or self._ended:
                return "".join(taken)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Streams text to `sink` up to the first of `markers`, which is returned and left unread. None at the end."""
        pattern, longest = _search_for(markers)
        while True:
            text, start = self._text, self._position
            found = pattern.search(text, start)
            stop = found.start() if found else len(text)
            if not self._ended and len(text) - stop < longest:  # a marker may be on its way
                held = min(opening(text[start:], marker) for marker in markers) + start
                if held <= stop:
                    found, stop = None, held
            if stop > start:
                sink(self.skip(stop - start))
            if found or self._ended:
                return found[0] if found else None
            yield


@lru_cache(maxsize=256)
def _search_for(markers: tuple[str, ...]) -> tuple[re.Pattern[str], int]:
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)"), max(map(len, markers), default=0)
