"""Sizes in whole units."""

from __future__ import annotations


def ceil_div(count: int, unit: int) -> int:
    """How many units hold `count`."""
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
