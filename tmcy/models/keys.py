"""What the model's modules read from `env`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tmcy.core.span import Span
from tmcy.core.tensor_map import Key


class Chunk(NamedTuple):
    """The part of one sequence in a step: `size` tokens from `position`, which start at the step's `token`.

    Attributes:
        tapped: outputs before this position were written by earlier steps, or are not wanted.
        sample: the row of logits that its last token gets, or -1.
    """

    slot: int
    token: int
    position: int
    size: int
    tapped: int
    sample: int

    @property
    def end(self) -> int:
        return self.position + self.size

    def tokens(self, start: int, end: int) -> slice:
        """Where positions [start, end) are among the step's tokens."""
        return slice(self.token + start - self.position, self.token + end - self.position)


@dataclass(frozen=True)
class Taps:
    """The caller's arrays for one request's outputs.

    Attributes:
        logits: float32 [positions, vocabulary].
        hidden: [positions, hidden], after the final norm.
        scores: `LOGPROB` entries [positions, 1 + n, 2] for the token after each position.
    """

    logits: Span | None = None
    hidden: Span | None = None
    scores: Span | None = None

    @property
    def spans(self) -> list[Span]:
        """Those that have rows."""
        return [span for span in (self.logits, self.hidden, self.scores) if span and len(span.array)]


EMBEDDINGS = Key[Mapping[int, Sequence[Span]]]("embeddings")
"""ADD: by slot, the rows that replace looked-up embeddings."""

TAPS = Key[Mapping[int, Taps]]("taps")
"""ADD: by slot, where outputs go."""

CHUNKS = Key[Sequence[Chunk]]("chunks")
"""PREPARE and UNPREP: the step's chunks that may have embeddings or taps. In a graph, none."""
