"""Reads a file of prompts, one to a line: plain text, or JSON Lines."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tmcy.cli.options import overridden
from tmcy.core import checks
from tmcy.core.files import lines_of, parse_json
from tmcy.core.generation_config import FIELD_NAMES, GenerationConfig

STANDARD_INPUT = "-"

_OWN_KEYS = ("prompt", "messages", "id")


@dataclass(frozen=True)
class Item:
    """One prompt. `index` counts prompts from 0, and `line` counts lines from 1, blank ones too."""

    index: int
    line: int
    prompt: Any
    config: GenerationConfig
    id: Any = None


def is_stream(path: str) -> bool:
    """Whether it is a standard stream, a pipe or a device, which cannot be read twice."""
    return path == STANDARD_INPUT or (os.path.exists(path) and not os.path.isfile(path))


def read_items(path: str, file_format: str | None, config: GenerationConfig) -> Iterator[Item]:
    """Reads lazily. A line that is not a prompt raises ValueError, which names it."""
    is_json = file_format == "jsonl" if file_format else path.lower().endswith((".jsonl", ".ndjson", ".json"))
    name = "standard input" if path == STANDARD_INPUT else path
    source: Any = nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb")  # noqa: SIM115
    with source as stream:
        filled = ((number, line) for number, line in lines_of(stream, name) if line.strip())
        for index, (number, line) in enumerate(filled):
            if not is_json:
                yield Item(index, number, line.strip(), config)
                continue
            if line.strip() in ("[", "{"):
                raise ValueError(f"{name}, line {number}: JSON Lines has one whole JSON object on each line")
            record = parse_json(line, name, number)
            try:
                item = Item(index, number, *_interpret(record, config))
            except ValueError as error:
                raise ValueError(f"{name}, line {number}: {error}") from None
            yield item


def _interpret(record: Any, config: GenerationConfig) -> tuple[Any, GenerationConfig, Any]:
    if isinstance(record, str):
        return record, config, None
    if not isinstance(record, dict):
        raise ValueError(f"each line must hold one object with a 'prompt' or 'messages', not {checks.show(record)}")
    checks.known_keys("key", record, (*_OWN_KEYS, *FIELD_NAMES))
    prompts = [record[key] for key in ("prompt", "messages") if record.get(key) is not None]
    if len(prompts) != 1:
        raise ValueError("give either 'prompt' or 'messages'")
    if not isinstance(prompts[0], (str, list)):
        raise ValueError(f"a prompt is a string or a list, not {checks.show(prompts[0])}")
    changes = {key: value for key, value in record.items() if key not in _OWN_KEYS and value is not None}
    return prompts[0], overridden(config, changes) if changes else config, record.get("id")
