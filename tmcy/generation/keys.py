"""What Generation's modules read from `env` and write to it."""

from __future__ import annotations

from typing import NamedTuple

from tmcy.backend.layouts import Array
from tmcy.core.tensor_map import Key


class Features(NamedTuple):
    """Which optional kernels some row of the step needs."""

    processed: bool
    logprobs: bool
    guided: bool


HAS_OTHER_ROWS = Key[bool]("has_other_rows")
"""SETUP: whether the step also has rows that need no mask."""

FAILED_SLOTS = Key[list[int]]("failed_slots")
"""SETUP, from GuidedDecoding: the slots whose grammar has just failed."""

LATE_SLOTS = Key[list[int]]("late_slots")
"""SETUP, from GuidedDecoding: the slots whose mask is not ready. Their samples fail, and must be tried again."""

FEATURES = Key[Features]("features")
"""FORWARD."""

MASKS = Key[Array]("masks")
"""FORWARD, from GuidedDecoding: a bit for each row and token, or None."""

PROCESSED_LOGITS = Key[Array]("processed_logits")
"""FORWARD, from LogitsProcessor: what is sampled."""

SAMPLED = Key[Array]("sampled")
"""FORWARD, from Sampling: a `SAMPLED_TOKEN` record for each row. StopCriteria completes the outcomes."""
