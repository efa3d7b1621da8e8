"""The places where a model that is split over ranks differs from a whole one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tmcy.backend.collectives import Collectives
from tmcy.backend.interface import Arena, Experts, Linear, ModelOps, Norm
from tmcy.backend.layouts import Array, StepPlan


class Whole:
    """The ops that write the residual stream or the logits, for a rank that has the whole model."""

    def __init__(self, ops: ModelOps) -> None:
        self._ops = ops

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array) -> None:
        """This rank's term of the embeddings. `total` must follow."""
        self._ops.embed(plan, history, table, out=out)

    def embed_nothing(self, plan: StepPlan, tokens: slice, history: Array, table: Array, *, out: Array) -> None:
        """Zero some tokens' terms, where the leading rank puts the caller's rows."""
        self._ops.embed(replace(plan, tokens=plan.tokens[tokens]), history, table, out=out, first_id=-len(table))

    def total(self, x: Array) -> None:
        """Sum the ranks' terms."""

    def add_projection(self, x: Array, linear: Linear, *, into: Array, next_norm: Norm | None) -> None:
        self._ops.add_projection(x, linear, into=into, next_norm=next_norm)

    def add_experts(self, x: Array, experts: Experts, plan: StepPlan, *, norm: Norm, next_norm: Norm | None) -> None:
        self._ops.add_experts(x, experts, plan, norm=norm, next_norm=next_norm)

    def project_head(self, x: Array, head: Linear, *, out: Array) -> None:
        self._ops.project(x, head, out=out)


class Shard(Whole):
    """The same for one rank of several. Each holds some heads, FFN columns and ids, and all of the residual stream.

    A projection back into the stream is a sum over ranks. Rank 0 adds its term to the stream and the
    others replace the stream by theirs, so one all-reduce in place gives the residual connection too.

    Args:
        logits_shape: the most rows of logits, and the ids that each rank holds.
    """

    def __init__(
        self, ops: ModelOps, collectives: Collectives, arena: Arena, *, rank: int, logits_shape: tuple[int, int]
    ) -> None:
        super().__init__(ops)
        self._leads = rank == 0
        self._collectives = collectives
        self._first_id = rank * logits_shape[1]
        self._logits = arena.empty(logits_shape, np.float32)

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array) -> None:
        self._ops.embed(plan, history, table, out=out, first_id=self._first_id)

    def total(self, x: Array) -> None:
        self._collectives.all_reduce(x)

    def add_projection(self, x: Array, linear: Linear, *, into: Array, next_norm: Norm | None) -> None:
        if self._leads:
            self._ops.add_projection(x, linear, into=into)
        else:
            self._ops.project(x, linear, out=into)
        self.total(into)

    def add_experts(self, x: Array, experts: Experts, plan: StepPlan, *, norm: Norm, next_norm: Norm | None) -> None:
        self._ops.add_experts(x, experts, plan, norm=norm, replace=not self._leads)
        self.total(x)

    def project_head(self, x: Array, head: Linear, *, out: Array) -> None:
        self._ops.project(x, head, out=self._logits[: len(x)])
        self._collectives.all_gather(self._logits[: len(x)], out=out)
