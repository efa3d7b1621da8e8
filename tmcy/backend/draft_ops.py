"""What drafters need besides a model's own ops."""

from __future__ import annotations

from typing import Protocol

from tmcy.backend.layouts import Array, SlotState, SplitPolicy, StepPlan
from tmcy.backend.model_ops import Norm

LONGEST_MATCH = 32
"""A lookup does not tell longer matches apart."""


class DraftOps(Protocol):
    """They follow `SamplingOps.commit`, and write drafts to each slot's history from its length on.

    `rows` are the step's `Row` records. A row gets no draft if it has no sample, and none for the
    last position of its sequence.
    """

    def look_up(self, rows: Array, state: SlotState, count: int) -> None:
        """Draft `count` tokens: those that followed the longest earlier occurrence of the history's end.

        Of equally long ones, it takes the latest. What follows repeats, if it is shorter than `count`.
        Without any occurrence, the newest token repeats.
        """

    def plan_pass(
        self,
        rows: Array,
        step: StepPlan,
        state: SlotState,
        split: SplitPolicy,
        *,
        index: int,
        shift: int,
        out: StepPlan,
    ) -> None:
        """Plan a pass of one token a row, whose logits give draft number `index`.

        With the slot's length L, that token is at position L + index - 1 - shift. While `index` is below
        `shift`, the `step` has computed that position, and a sample's `token` names it there. `out` has a
        token and a sample for each row, and equally many work items for each, of which some may be unused.
        It starts only when all earlier work has ended.
        """

    def plan_block(
        self, rows: Array, state: SlotState, split: SplitPolicy, *, count: int, mask_id: int, out: StepPlan
    ) -> None:
        """Plan one pass that gives each row `count` drafts, from a block of its newest token and then masks.

        A block has `out.max_query_tokens` tokens, of which the last `count` give a draft each. Where a row can use
        fewer drafts, its block ends as much sooner, and padding follows. The masks are written to the history, where
        the drafts will replace them. `out.samples` has every row's first draft, then every row's second, and so on.
        Its work items are as in `plan_pass`. It starts only when all earlier work has ended.
        """

    def embed_previous(self, samples: Array, state: SlotState, table: Array, *, out: Array) -> None:
        """out[i] = table[the id before sample i's position]. A padding sample's row may hold anything."""

    def add_logits(self, terms: Array, *, out: Array) -> None:
        """Add float32 `terms` to the first columns of `out`."""

    def place(self, x: Array, *, out: Array, part: int = 0, norm: Norm | None = None) -> None:
        """Write norm(x) to the `part`-th run of columns of `out`."""

    def map_logits(self, logits: Array, sources: Array, *, out: Array) -> None:
        """out[:, i] = logits[:, sources[i]], or -inf where that is negative. `sources` are whole float32 numbers."""

    def write_drafts(self, samples: Array, sampled: Array, state: SlotState) -> None:
        """history[slot, length] = the sampled token, for each sample."""
