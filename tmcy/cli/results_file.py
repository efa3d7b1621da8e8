"""Writes answers as JSON Lines, so that a run that was stopped in any way can be taken up again.

Answers go out in the order of the input, so the file is always the beginning of the finished one.
Each carries a digest of what was asked, which tells this run's file from another's.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from tmcy.cli.prompt_file import Item, is_stream
from tmcy.pipeline import Response

Slot = tuple[Item, int]
"""An answer that is owed: its prompt and its choice."""

_RECORD_START = b'{"index": '


def slots_of(items: Iterable[Item]) -> Iterator[Slot]:
    return ((item, choice) for item in items for choice in range(item.config.n))


class ResultsFile:
    def __init__(self, stream: BinaryIO, name: str, setting: object) -> None:
        """`setting` is whatever decides the answers apart from the items, in JSON's types."""
        self._stream = stream
        self._name = name
        self._setting = setting

    def skip_written(self, slots: Iterator[Slot]) -> int:
        """Takes from `slots` those that the file already answers, and returns how many they are."""
        if not (self._stream.readable() and self._stream.seekable()):
            return 0
        self._stream.seek(0)
        count = end = 0
        for line in self._stream:
            if not line.endswith(b"\n") and line[: len(_RECORD_START)] == _RECORD_START[: len(line)]:
                self._stream.truncate(end)  # the process was killed in the middle of this line
                break
            slot = next(slots, None)
            if slot is None or _digest_in(line) != self._digest(slot):
                raise ValueError(
                    f"{self._name}, line {count + 1}: this does not answer the same input with the same settings, "
                    "so the file cannot be continued; remove it, or choose another --output"
                )
            count, end = count + 1, end + len(line)
        self._stream.seek(0, os.SEEK_END)
        return count

    def write(self, slot: Slot, response: Response) -> None:
        item, choice = slot
        record = {
            "index": item.index,
            "choice": choice if item.config.n > 1 else None,
            "id": item.id,
            "text": response.text,
            "finish_reason": response.finish_reason,
            "error": response.error_message,
            "prompt_tokens": response.input_token_len,
            "generated_tokens": response.generate_token_len,
            "token_ids": None if response.logprobs is None else response.token_ids,
            "logprobs": response.logprobs,
            "prompt_logprobs": response.prompt_logprobs,
            "ppl": response.ppl,
            "digest": self._digest(slot),
        }
        line = json.dumps({key: value for key, value in record.items() if value is not None}, ensure_ascii=False)
        self._stream.write(line.encode(errors="backslashreplace") + b"\n")  # which is JSON's escape for a surrogate
        self._stream.flush()

    def _digest(self, slot: Slot) -> str:
        item, choice = slot
        asked = json.dumps([self._setting, item.prompt, item.id, vars(item.config), choice], sort_keys=True)
        return hashlib.blake2b(asked.encode(), digest_size=6).hexdigest()


@contextmanager
def open_results(path: str | None, setting: object) -> Iterator[ResultsFile]:
    """The file at `path`, never overwritten, or standard output."""
    if path is None or path == "-":
        yield ResultsFile(sys.stdout.buffer, "standard output", setting)
        return
    with open(path, "ab") if is_stream(path) else open(path, "a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing to {path}") from None
        yield ResultsFile(stream, path, setting)


def _digest_in(line: bytes) -> Any:
    try:
        return json.loads(line)["digest"]
    except (ValueError, KeyError, TypeError):
        return None
