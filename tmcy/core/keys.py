"""The keys of `env` that several packages use. A key with a package's own type is declared beside that type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tmcy.backend.layouts import Array, Row, StepPlan
from tmcy.core.request import RequestSpec, RequestState
from tmcy.core.tensor_map import Key
from tmcy.runtime.batch_copy import BatchCopy


class NewRequest(NamedTuple):
    """A request that has just got its slot."""

    slot: int
    spec: RequestSpec
    state: RequestState


NEW_REQUESTS = Key[Sequence[NewRequest]]("new_requests")
"""ADD."""

COPY = Key[BatchCopy]("copy")
"""ADD and SETUP: takes the uploads that modules need."""

HOST_ROWS = Key[Sequence[Row]]("host_rows")
"""The rows that need the host: at SETUP for a mask, at PREPARE for `eager_until`, at UNPREP for outputs."""

ROWS = Key[Array]("rows")
"""PREPARE: the step's `Row` records on the device."""

PLANS = Key[Sequence[StepPlan]]("plans")
"""PREPARE and FORWARD: what the step computes, with a plan for each cache group. Without a model there are none."""

HIDDEN_STATES = Key[Array]("hidden_states")
"""The residual stream, [tokens, hidden]."""

SAMPLED_STATES = Key[Array]("sampled_states")
"""FORWARD: the stream after the last layer, a row for each of `SAMPLES`, if the step finishes no other rows."""

HAS_OUTPUTS = Key[bool]("has_outputs")
"""FORWARD, in a step with prompts: whether UNPREP will read the stream."""

LOGITS = Key[Array]("logits")
"""The model's own logits, a row for each of `SAMPLES`."""

SAMPLES = Key[Array]("samples")
"""Which sequence each row of logits belongs to: `StepPlan.samples`."""

DRAFTS = Key[int]("drafts")
"""FORWARD: how many tokens to draft for each sequence."""

SLOTS = Key[Sequence[int]]("slots")
"""DEL: the slots that are given up."""
