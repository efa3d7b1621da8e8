"""Three filters that take an answer in pieces. What each gives in all never depends on where the pieces end.

ids -> StopPhrases -> Detokenizer -> StopStrings -> text
"""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Mapping, Sequence


class StopPhrases:
    """Holds back the ids that may turn out to be the stop phrase, which is no part of the text.

    The engine decides whether a phrase stops the request. This only finds which ids it was.
    """

    def __init__(self, phrases: Iterable[tuple[int, ...]]) -> None:
        self._phrases = sorted(phrases, key=len, reverse=True)
        self._openers = {phrase[0] for phrase in self._phrases}
        self._held: list[int] = []

    def push(self, ids: list[int]) -> list[int]:
        """The ids that can no longer belong to a stop phrase."""
        ids = self._held + ids
        self._held = []
        if not self._openers.isdisjoint(ids):
            for start in range(max(0, len(ids) - len(self._phrases[0])), len(ids)):
                tail = tuple(ids[start:])
                if any(phrase[: len(tail)] == tail for phrase in self._phrases):
                    ids, self._held = ids[:start], ids[start:]
                    break
        return ids

    def finish(self, stopped: bool) -> tuple[list[int], list[int]]:
        """The held ids, split into those of the text and those of the phrase that stopped the request."""
        held, self._held = self._held, []
        for phrase in self._phrases if stopped else ():
            if tuple(held[-len(phrase) :]) == phrase:
                return held[: -len(phrase)], list(phrase)
        return held, []


class Detokenizer:
    """Turns ids into text, and holds the bytes of a character until it is whole.

    A character that is never completed is never shown. Bytes that can start none become U+FFFD.
    """

    def __init__(self, spellings: Mapping[int, bytes], drop_first_space: bool = False) -> None:
        self._spellings = spellings
        self._drop_first_space = drop_first_space
        self._partial = b""

    def push(self, ids: Sequence[int]) -> str:
        data = self._partial + b"".join(map(self._spellings.__getitem__, ids))
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if self._drop_first_space and text:
            self._drop_first_space = False
            return text.removeprefix(" ")
        return text


class StopStrings:
    """Cuts text at the first stop string to be completed, and holds back whatever may be the start of one.

    A stop string may name special tokens that the text does not show. `hidden` gives their ids by
    their text. Each stands in the matching as a lone surrogate, which no decoded text contains.

    Attributes:
        matched: The stop string that was found, or None.
        matched_text: The same, as the answer's text would show it.
    """

    def __init__(self, strings: Iterable[str], hidden: Mapping[str, int] | None = None) -> None:
        longest_first = sorted((hidden or {}).items(), key=lambda entry: -len(entry[0]))
        self._marks = {token: chr(0xD800 + place) for place, (_, token) in enumerate(longest_first)}
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._strings: dict[str, str] = {}  # each stop string, by what is searched for
        for string in strings:
            marked = string
            for text, token in longest_first:
                marked = marked.replace(text, self._marks[token])
            self._strings |= {string: string, marked: string}  # the model may also spell the token out
        self._held = ""
        self.matched: str | None = None
        self.matched_text = ""

    def push(self, text: str, token: int = -1) -> str:
        """Takes the text that `token` added, and returns what is now certain to come before any stop string."""
        if self.matched is not None:
            return ""
        text = self._held + text + self._marks.get(token, "")
        found = [(start + len(stop), start, stop) for stop in self._strings if (start := text.find(stop)) >= 0]
        if found:
            _, start, stop = min(found)
            self.matched, self.matched_text, self._held = self._strings[stop], self._shown(stop), ""
        else:
            start = min((opening(text, stop) for stop in self._strings), default=len(text))
            self._held = text[start:]
        return self._shown(text[:start])

    def finish(self) -> str:
        """The text that was held for a stop string that never came."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        return text.translate(self._unmark) if self._unmark else text


def opening(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts, or the length of `text`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
