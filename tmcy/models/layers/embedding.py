"""From token ids to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tmcy.backend.collectives import Collectives
from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import ModelOps, Norm
from tmcy.checkpoint.tensors import Part
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class Embedding:
    """A table of `vocab` rows, of which each rank holds a run.

    Attributes:
        table_scale: multiplies rows from the table. It is first rounded to their dtype, as transformers rounds it.
        norm_eps: if given, rows from the table get an RMS norm without a weight.
        stream_scale: multiplies every row that enters the stream, the caller's input embeddings too.
    """

    vocab: int
    hidden: int
    table_scale: float = 1.0
    norm_eps: float | None = None
    stream_scale: float = 1.0

    def build(self, weights: WeightBuilder, module: str, *, std: float) -> EmbeddingBlock:
        """`std` is that of random weights."""
        ids = weights.share(self.vocab)
        table = weights.table(Part(module, (self.vocab, self.hidden), ids, weights.hidden), std=std)
        return EmbeddingBlock(self, table, weights.rank * ids.size)


@dataclass(frozen=True)
class EmbeddingBlock:
    spec: Embedding
    table: Array
    first_id: int

    def forward(
        self,
        ops: ModelOps,
        device: Device,
        collectives: Collectives | None,
        plan: StepPlan,
        history: Array,
        input_embeddings: Sequence[tuple[slice, Array | None]],
        *,
        out: Array,
    ) -> None:
        """One rank has each token's row and the others write zeros, so a sum over the ranks gives them all."""
        spec, table = self.spec, self.table
        ops.embed(plan, history, table, out=out, first_id=self.first_id)
        if spec.table_scale != 1:
            ops.scale(out, float(table.dtype.type(spec.table_scale)))
        if spec.norm_eps is not None:
            ops.normalize(out, Norm(None, spec.norm_eps), out=out)
        for tokens, rows in input_embeddings:
            if rows is not None:
                device.copy(rows, out=out[tokens])
            else:  # no id is in a table that ends at 0, so this writes zeros
                ops.embed(
                    replace(plan, tokens=plan.tokens[tokens]), history, table, out=out[tokens], first_id=-len(table)
                )
        if collectives:
            collectives.all_reduce(out)
        if spec.stream_scale != 1:
            ops.scale(out, spec.stream_scale)
