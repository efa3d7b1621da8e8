"""Opens a file of prompts, and reads text, JSON Lines and JSON arrays."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

from tmcy.cli.prompt_files.items import Item, item_of, setting_keys
from tmcy.cli.prompt_files.tables import table_records
from tmcy.core.files import lines_of, parse_json
from tmcy.core.generation_config import GenerationConfig

logger = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[str, Any]]
"""Each record, after its place in the file: "line 3" or "item 2"."""

STANDARD_INPUT = "-"
FORMATS = ("text", "jsonl", "json", "csv", "tsv")


def is_stream(path: str) -> bool:
    """Whether it is a standard stream, a pipe or a device, which cannot be read twice."""
    return path == STANDARD_INPUT or (os.path.exists(path) and not os.path.isfile(path))


def read_items(
    path: str, file_format: str | None, config: GenerationConfig | None, column: str | None = None
) -> Iterator[Item]:
    """Reads lazily. A record that is not a prompt raises ValueError, which names its place.

    Args:
        file_format: One of FORMATS. None goes by the file's name.
        config: What a record's own settings are added to. With None nothing is generated, so they are extra columns.
        column: The column or key that holds the prompt, if that is not "prompt" or "messages".
    """
    name = "standard input" if path == STANDARD_INPUT else path
    suffix = os.path.splitext(path)[1][1:].lower().replace("ndjson", "jsonl")
    kind = file_format or (suffix if suffix in FORMATS else "text")
    if kind == "text" and column is not None:
        raise ValueError(f"{name} is read as plain text, which has no columns; name its format with --format")
    source: Any = nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb")  # noqa: SIM115
    with source as stream:
        lines = lines_of(stream, name)
        if kind == "text":
            records = _text_records(lines, name, guessed=file_format is None)
        elif "json" in kind:
            records = _json_records(lines, name)
        else:
            records = table_records(lines, name, column, setting_keys(config))
        for index, (place, record) in enumerate(records):
            try:
                item = item_of(index, place, record, config, column)
            except ValueError as error:
                raise ValueError(f"{name}, {place}: {error}") from None
            yield item


def _text_records(lines: Lines, name: str, guessed: bool) -> Records:
    for number, line in lines:
        if number == 1 and guessed and line.lstrip().startswith(('{"', '[{"')):
            logger.warning("%s looks like JSON, but is read as plain text; --format says which it is", name)
        if line.strip():
            yield f"line {number}", line.strip()


def _json_records(lines: Lines, name: str) -> Records:
    """JSON Lines, or one array, whatever the file is called."""
    filled = ((number, line) for number, line in lines if line.strip())
    for count, (number, line) in enumerate(filled):
        if count == 0 and line.lstrip().startswith("["):
            text = "\n".join(chain([line], (later for _, later in lines)))
            yield from ((f"item {place}", each) for place, each in enumerate(parse_json(text, name, number), 1))
        elif line.strip() in ("[", "{"):
            raise ValueError(
                f"{name}, line {number}: JSON Lines has one whole JSON object on each line; "
                "objects of several lines go in one array"
            )
        else:
            yield f"line {number}", parse_json(line, name, number)
