"""Writes answers as JSON Lines, so that a run that was stopped in any way can be taken up again.

Answers go out in the order of the input, so the file is always the beginning of the finished one.
Each names its format, and carries a digest and a setup, which tell this run's file from another's.
A record that names no format is of format 1.
"""

from __future__ import annotations

import fcntl
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from tmcy.cli.digests import FORMAT, Run, digest
from tmcy.cli.prompt_files import Item, is_stream
from tmcy.pipeline import Response

Slot = tuple[Item, int]
"""An answer that is owed: its prompt and its choice."""

_FOREIGN = "it is not one of tmcy's answers"


def slots_of(items: Iterable[Item]) -> Iterator[Slot]:
    return ((item, choice) for item in items for choice in range(item.config.n))


class ResultsFile:
    def __init__(self, stream: BinaryIO, name: str, run: Run) -> None:
        self._stream = stream
        self._name = name
        self._run = run
        self._torn_at: int | None = None  # where a record starts that a killed process left unfinished

    def skip_written(self, slots: Iterator[Slot]) -> tuple[int, Slot | None]:
        """Takes from `slots` those that the file answers. Returns their number, and the first that it does not.

        Raises ValueError if the file holds anything else. It changes nothing.
        """
        count = end = 0
        slot = next(slots, None)
        if not (self._stream.readable() and self._stream.seekable()):
            return count, slot
        self._stream.seek(0)
        for line in self._stream:
            if difference := self._difference(line, slot):
                raise ValueError(
                    f"{self._name}, line {count + 1}: this does not answer the same input with the same settings: "
                    f"{difference}. The file cannot be continued; remove it, or choose another --output"
                )
            if not line.endswith(b"\n"):
                self._torn_at = end
                break
            count, end, slot = count + 1, end + len(line), next(slots, None)
        self._stream.seek(0, os.SEEK_END)
        return count, slot

    def write(self, slot: Slot, response: Response) -> None:
        own = _head(slot) | _answer(response) | {"format": FORMAT, "setup": self._run.setup}
        record = {key: value for key, value in own.items() if value is not None}
        for name, value in slot[0].extras.items():
            key = name
            while key in own or (key != name and key in slot[0].extras):
                key = f"input_{key}"
            record[key] = value
        if self._torn_at is not None:
            self._stream.truncate(self._torn_at)
            self._torn_at = None
        self._stream.write(_encoded(record) + b"\n")
        self._stream.flush()

    def _difference(self, line: bytes, slot: Slot | None) -> str | None:
        """Why `line` is neither the answer to `slot` nor the torn start of it."""
        try:
            record, length = json.JSONDecoder().raw_decode(text := line.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return None if slot is not None and not line.endswith(b"\n") and _is_torn(line, slot) else _FOREIGN
        if not isinstance(record, dict) or not isinstance(record.get("digest"), str) or text[length:].strip():
            return _FOREIGN
        if slot is None:
            return "the input has fewer prompts than the file has answers"
        if "format" not in record:
            same = record["digest"] == self._run.format_1_digest(*slot)
            return None if same else "the model's name, the prompt or a setting differs"
        if record["format"] != FORMAT or not isinstance(record.get("setup"), dict):
            return f"it is of format {record['format']!r}, and this version of tmcy reads formats up to {FORMAT}"
        parts = ("the prompt or another of its columns differs", "the generation settings differ")
        hashes = zip(parts, record["digest"].partition("-")[::2], digest(*slot).split("-"), strict=True)
        differences = [part for part, stored, now in hashes if stored != now]
        return "; ".join(differences + _setup_differences(record["setup"], self._run.setup)) or None


@contextmanager
def open_results(path: str | None, run: Run) -> Iterator[ResultsFile]:
    """The file at `path`, never overwritten, or standard output."""
    if path is None or path == "-":
        yield ResultsFile(sys.stdout.buffer, "standard output", run)
        return
    with open(path, "ab") if is_stream(path) else open(path, "a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing to {path}") from None
        yield ResultsFile(stream, path, run)


def _head(slot: Slot) -> dict[str, Any]:
    """The fields that are known before the answer. They come first, so that a torn record can be recognised."""
    item, choice = slot
    return {
        "index": item.index,
        "choice": choice if item.config.n > 1 else None,
        "id": item.id,
        "digest": digest(*slot),
    }


def _answer(response: Response) -> dict[str, Any]:
    arrays = {name: getattr(response, name) for name in ("logits", "last_hidden_state", "hidden_states")}
    return {
        "text": response.text,
        "content": response.content,
        "reasoning_content": response.reasoning_content,
        "tool_calls": response.message().get("tool_calls"),
        "finish_reason": response.finish_reason,
        "error": response.error_message,
        "prompt_tokens": response.input_token_len,
        "generated_tokens": response.generate_token_len,
        "token_ids": None if response.logprobs is None else response.token_ids,
        "logprobs": response.logprobs,
        "prompt_logprobs": response.prompt_logprobs,
        "ppl": response.ppl,
        **{name: None if rows is None else rows.astype("float32").tolist() for name, rows in arrays.items()},
    }


def _is_torn(line: bytes, slot: Slot) -> bool:
    head = {key: value for key, value in _head(slot).items() if value is not None}
    format_1_head = {key: value for key, value in head.items() if key != "digest"}
    starts = (_encoded(each | {"text": ""}).removesuffix(b'"}') for each in (head, format_1_head))
    return any(line[: len(start)] == start[: len(line)] for start in starts)


def _setup_differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    hashed = {"model": "the model's weights or settings differ", "chat_template": "the chat template's settings differ"}
    return [
        hashed.get(name) or f"{name} was {stored.get(name, 'not set')} and is now {now.get(name, 'not set')}"
        for name in stored | now
        if stored.get(name) != now.get(name)
    ]


def _encoded(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")  # JSON's escape for a surrogate
