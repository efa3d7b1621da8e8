"""An array that belongs to a run of positions in a sequence."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.layouts import Array


@dataclass(frozen=True)
class Span:
    """Row i of `array` belongs to position `start + i`."""

    start: int
    array: Array

    @property
    def end(self) -> int:
        return self.start + len(self.array)

    def overlap(self, start: int, end: int) -> tuple[int, int]:
        """The positions that it shares with [start, end). If none, the first is not below the second."""
        return max(start, self.start), min(end, self.end)

    def rows(self, start: int, end: int) -> Array:
        """A view of the rows for positions [start, end)."""
        return self.array[start - self.start : end - self.start]
