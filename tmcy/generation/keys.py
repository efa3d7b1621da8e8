"""What Generation's modules read from `env` and write to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.core.span import Span
from tmcy.core.tensor_map import Key
from tmcy.generation.recipe import Recipe


class Grammars(Protocol):
    """A grammar engine: `tmcy.text.grammar.GrammarCompiler` is one, and describes the methods."""

    def matcher(self, response_format: Mapping[str, Any]) -> Any: ...

    def advance_and_fill(
        self, matchers: Sequence[Any], tokens: Sequence[int], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]: ...


@dataclass
class Guide:
    """One request's way through its grammar.

    Attributes:
        drawn: gives the generated ids from an index on.
        fail: ends the request with a message.
        consumed: how many generated ids the matcher has seen.
    """

    matcher: Any
    drawn: Callable[[int], Sequence[int]]
    fail: Callable[[str], None]
    consumed: int = 0


class Newcomer(NamedTuple):
    """A request at ADD. `ids` is its prompt as int32, except where `device_ids` hold it."""

    slot: int
    ids: np.ndarray
    device_ids: Sequence[Span]
    recipe: Recipe
    guide: Guide | None


class Features(NamedTuple):
    """Which optional kernels some row of the step needs."""

    processed: bool
    logprobs: bool
    guided: bool


NEWCOMERS = Key[Sequence[Newcomer]]("newcomers")
"""ADD."""

GUIDED_ROWS = Key[Sequence[tuple[int, int]]]("guided_rows")
"""SETUP: (row of logits, slot) for the rows that need a mask. Their earlier draws have all been read."""

FAILED_SLOTS = Key[list[int]]("failed_slots")
"""SETUP, from GuidedDecoding: the slots whose grammar has just failed."""

FEATURES = Key[Features]("features")
"""FORWARD."""

MASKS = Key[Array]("masks")
"""FORWARD, from GuidedDecoding: a bit for each row and token, or None."""

PROCESSED_LOGITS = Key[Array]("processed_logits")
"""FORWARD, from LogitsProcessor: what is sampled."""

DRAWS = Key[Array]("draws")
"""FORWARD, from Sampling: (token, `Outcome`) for each row. StopCriteria completes the outcome."""
