"""Makes text from a checkpoint or an input file safe to print: a terminal obeys the escape codes in it."""

from __future__ import annotations

import logging


def printable(text: str) -> str:
    """`text` with its control characters spelt out, except newlines and tabs."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
