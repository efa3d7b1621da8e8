"""Reads CSV and TSV with a header, as spreadsheets save them."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from tmcy.cli.prompt_files.items import PROMPT_KEYS, key_of
from tmcy.core import checks

_DELIMITERS = "\t;,"
_NO_DELIMITER = "\x1f"
_LINES_ABOVE_HEADER = 20
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_TEXTS = ("stop_words", "bad_words", "adapter_name")


def table_records(
    lines: Iterator[tuple[int, str]], name: str, column: str | None, settings: tuple[str, ...]
) -> Iterator[tuple[str, Any]]:
    """Each row that is not empty, by column name, after its line. Titles above the header are skipped.

    The cells of `settings` are read as JSON.
    """
    csv.field_size_limit(sys.maxsize)
    top = [line for _, line in islice(lines, _LINES_ABOVE_HEADER + 1)]
    if not any(map(str.strip, top)):
        return
    above, delimiter, header = _find_header(top, name, column)
    below = chain(top[above + 1 :], (line for _, line in lines))
    rows = csv.reader((line + "\n" for line in below), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {above + 2 + rows.line_num}"
        try:
            cells = [cell.strip() for cell in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            advice = 'a cell in quotes ends with a quote, and writes one inside it as ""'
            raise ValueError(f"{name}, {place}: {error}; {advice}") from None
        if any(cells[len(header) :]):
            raise ValueError(
                f"{name}, {place}: this row has {len(cells)} cells and the header {len(header)}; "
                f"put a cell that contains {delimiter!r} in double quotes"
            )
        cells = (cells + [""] * len(header))[: len(header)]
        if any(cells) and cells != header:  # joined files repeat their header
            yield place, _record(header, cells, column, settings)


def _find_header(top: list[str], name: str, column: str | None) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its delimiter, and its names. It is the first to name the prompt."""
    wanted = PROMPT_KEYS if column is None else (key_of(column),)
    for above, line in enumerate(top):
        # With one column, a spreadsheet leaves unquoted whatever is not its own delimiter, so none may split.
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if any(key_of(cell) in wanted for cell in header):
                for key, count in Counter(map(key_of, filter(None, header))).items():
                    if count > 1:
                        raise ValueError(f"{name}, line {above + 1}: {count} columns are called {key!r}")
                return above, delimiter, header
    first = next(line for line in top if line.strip())
    raise ValueError(
        f"{name} has no column called {' or '.join(map(repr, wanted))}; it begins {checks.show(first)}. "
        "Name the column with --column, or use --format text for one prompt to a line"
    )


def _record(header: list[str], cells: list[str], column: str | None, settings: tuple[str, ...]) -> dict[str, Any]:
    record = {}
    for number, (title, cell) in enumerate(zip(header, cells, strict=True), 1):
        key = key_of(title)
        if column is not None and (key == key_of(column) or key in PROMPT_KEYS):
            record[title] = cell or None
        elif key in (*settings, "messages"):
            record[title] = _value(key, cell)
        elif key in ("prompt", "id"):
            record[title] = cell or None
        elif title or cell:
            record[title or f"column_{number}"] = cell
    return record


def _value(key: str, cell: str) -> Any:
    """A cell as JSON. One that is not, or is ambiguous, stays text, for the setting's own check to refuse."""
    if not cell:
        return None
    if key not in _FRACTIONS and re.fullmatch(r"\d{1,3}([.,]\d{3})+", cell):  # 1.000 may be one or a thousand
        return cell
    if key not in _TEXTS:
        for number in (int, float):
            with suppress(ValueError):
                return number(cell.replace(",", "."))
    try:
        value = json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    except (ValueError, RecursionError):
        return cell
    return cell if key in _TEXTS and not isinstance(value, list) else value
