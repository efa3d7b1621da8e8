"""What drafters need, one row at a time. `DraftOps` says what each op does."""

from __future__ import annotations

import numpy as np

from tmcy.backend.draft_ops import LONGEST_MATCH
from tmcy.backend.layouts import BLOCK_TOKENS, PADDING, SETTINGS, Array, Row, SlotState, SplitPolicy, StepPlan
from tmcy.backend.model_ops import Norm
from tmcy.backend.reference.model import rms_norm
from tmcy.backend.reference.streams import Queueing, queued
from tmcy.backend.rounding import ceil_div


def _room(row: Row, state: SlotState) -> int:
    """How many drafts the row's sequence can use."""
    if not row.samples or row.slot == PADDING:
        return 0
    return state.settings[row.slot].view(SETTINGS)[0]["max_length"] - 1 - state.lengths[row.slot]


def _clear(plan: StepPlan) -> None:
    plan.tokens[:], plan.samples[:], plan.decode_work[:] = (PADDING, 0, 1), (0, PADDING, 0, 0), 0


def _plan_tokens(row: Row, first: int, positions: range, split: SplitPolicy, tokens: Array, work: Array) -> None:
    """Write a row's tokens from index `first` on, and its own `work` items."""
    for token, position in enumerate(positions, first):
        tokens[token] = row.slot, position, max(row.rope_length, position + 1)
    splits = min(len(work), ceil_div(positions[-1] // BLOCK_TOKENS + 1, split.min_blocks))
    for share in range(splits):
        work[share] = first, positions[0], row.table, share, splits, len(positions)


class ReferenceDraftOps(Queueing):
    @queued
    def look_up(self, rows: Array, state: SlotState, count: int) -> None:
        for row in map(Row._make, rows.tolist()):
            if (wanted := min(count, _room(row, state))) <= 0:
                continue
            history, length = state.history[row.slot], state.lengths[row.slot]
            start, ends = length - 1, np.arange(1, length)
            for back in range(1, min(LONGEST_MATCH, length) + 1):
                ends = ends[ends >= back]
                if not len(ends := ends[history[ends - back] == history[length - back]]):
                    break
                start = ends[-1]
            history[length : length + wanted] = np.resize(history[start:length], wanted)

    @queued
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
        _clear(out)
        work = np.split(out.decode_work, len(rows))
        for number, row in enumerate(map(Row._make, rows.tolist())):
            if index >= _room(row, state):
                continue
            length = state.lengths[row.slot] + index
            position, token = length - 1 - shift, number
            if index < shift and (token := row.token + position - step.tokens[row.token, 1]) < row.token:
                continue
            _plan_tokens(row, number, range(position, position + 1), split, out.tokens, work[number])
            out.samples[number] = token, row.slot, length, 0

    @queued
    def plan_block(
        self, rows: Array, state: SlotState, split: SplitPolicy, *, count: int, mask_id: int, out: StepPlan
    ) -> None:
        _clear(out)
        work, skipped = np.split(out.decode_work, len(rows)), out.max_query_tokens - count
        for number, row in enumerate(map(Row._make, rows.tolist())):
            if (drafts := min(count, _room(row, state))) <= 0:
                continue
            length, first = state.lengths[row.slot], number * out.max_query_tokens
            positions = range(length - 1, length - 1 + skipped + drafts)
            _plan_tokens(row, first, positions, split, out.tokens, work[number])
            state.history[row.slot, length : positions.stop] = mask_id
            for index in range(drafts):
                out.samples[index * len(rows) + number] = first + skipped + index, row.slot, length + index, 0

    @queued
    def embed_previous(self, samples: Array, state: SlotState, table: Array, *, out: Array) -> None:
        for row, (_, slot, length, _) in enumerate(samples.tolist()):
            out[row] = np.nan if slot == PADDING else table[state.history[slot, length - 1]]

    @queued
    def add_logits(self, terms: Array, *, out: Array) -> None:
        out[:, : terms.shape[1]] += terms

    @queued
    def place(self, x: Array, *, out: Array, part: int = 0, norm: Norm | None = None) -> None:
        width = x.shape[1]
        out[:, part * width : (part + 1) * width] = rms_norm(x, norm)

    @queued
    def map_logits(self, logits: Array, sources: Array, *, out: Array) -> None:
        out[:, : len(sources)] = np.where(sources < 0, -np.inf, logits[:, sources.astype(int)])

    @queued
    def write_drafts(self, samples: Array, sampled: Array, state: SlotState) -> None:
        for (_, slot, length, _), (token, _) in zip(samples.tolist(), sampled.tolist(), strict=True):
            if slot != PADDING:
                state.history[slot, length] = token
