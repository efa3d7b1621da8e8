"""The keys of `env` that several packages use. A key with a package's own type is declared beside that type."""

from __future__ import annotations

from collections.abc import Sequence

from tmcy.backend.layouts import Array, StepPlan
from tmcy.core.tensor_map import Key
from tmcy.runtime.batch_copy import BatchCopy

COPY = Key[BatchCopy]("copy")
"""ADD, SETUP and FETCH: takes the copies that modules need."""

SLOTS = Key[Sequence[int]]("slots")
"""DEL: the slots that are given up."""

PLAN = Key[StepPlan]("plan")
"""PREPARE and FORWARD: what the step computes."""

HIDDEN_STATES = Key[Array]("hidden_states")
"""The residual stream, [tokens, hidden]."""

LOGITS = Key[Array]("logits")
"""The model's own logits, a row for each of `SAMPLES`."""

SAMPLES = Key[Array]("samples")
"""Which sequence each row of logits belongs to: `StepPlan.samples`."""
