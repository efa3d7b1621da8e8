"""`DraftOps` on the GPU: launches cuda/drafts.cu."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tmcy.backend.draft_ops import LONGEST_MATCH
from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.rowwise import norm_fields, norm_threads
from tmcy.backend.layouts import Array, SlotState, SplitPolicy, StepPlan
from tmcy.backend.model_ops import Norm
from tmcy.backend.rounding import ceil_div


def _history(state: SlotState) -> dict[str, Any]:
    return {"history": state.history, "history_stride": state.history.shape[1]}


def _sequences(rows: Array, state: SlotState) -> dict[str, Any]:
    return {"rows": rows, "lengths": state.lengths, "settings": state.settings, **_history(state)}


def _pass(rows: Array, split: SplitPolicy, plan: StepPlan) -> dict[str, Any]:
    return {
        "tokens": plan.tokens,
        "samples": plan.samples,
        "decode_work": plan.decode_work,
        "most_splits": len(plan.decode_work) // len(rows),
        "min_blocks": split.min_blocks,
    }


class CudaDraftOps:
    def __init__(self, launcher: Launcher, dtype: np.dtype) -> None:
        launcher.load([variants.drafts(dtype)])
        self._kernel = partial(launcher.kernel, variants.drafts(dtype))

    def look_up(self, rows: Array, state: SlotState, count: int) -> None:
        self._kernel("look_up")((len(rows),), 1024, count=count, longest_match=LONGEST_MATCH, **_sequences(rows, state))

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
        self._kernel("plan_pass")(
            (len(rows),),
            32,
            overlap=False,
            step_tokens=step.tokens,
            index=index,
            shift=shift,
            **_sequences(rows, state),
            **_pass(rows, split, out),
        )

    def plan_block(
        self, rows: Array, state: SlotState, split: SplitPolicy, *, count: int, mask_id: int, out: StepPlan
    ) -> None:
        self._kernel("plan_block")(
            (len(rows),),
            32,
            overlap=False,
            count=count,
            block_tokens=out.max_query_tokens,
            mask_id=mask_id,
            **_sequences(rows, state),
            **_pass(rows, split, out),
        )

    def embed_previous(self, samples: Array, state: SlotState, table: Array, *, out: Array) -> None:
        self._kernel("embed_previous")(
            (len(samples),), 32, samples=samples, table=table, out=out, width=out.shape[1], **_history(state)
        )

    def add_logits(self, terms: Array, *, out: Array) -> None:
        self._kernel("add_logits")(
            (ceil_div(terms.shape[1], 1024), len(out)),
            256,
            terms=terms,
            out=out,
            width=terms.shape[1],
            out_stride=out.shape[1],
        )

    def place(self, x: Array, *, out: Array, part: int = 0, norm: Norm | None = None) -> None:
        self._kernel("place")(
            (len(out),),
            norm_threads(x),
            x=x,
            out=out,
            normed=norm is not None,
            width=x.shape[1],
            out_width=out.shape[1],
            first_column=part * x.shape[1],
            **norm_fields(norm),
        )

    def map_logits(self, logits: Array, sources: Array, *, out: Array) -> None:
        self._kernel("map_logits")(
            (ceil_div(len(sources), 1024), len(out)),
            256,
            logits=logits,
            sources=sources,
            out=out,
            vocab=len(sources),
            stride=logits.shape[1],
            out_stride=out.shape[1],
        )

    def write_drafts(self, samples: Array, sampled: Array, state: SlotState) -> None:
        self._kernel("write_drafts")(
            (ceil_div(len(samples), 128),), 128, samples=samples, sampled=sampled, rows=len(samples), **_history(state)
        )
