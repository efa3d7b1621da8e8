"""From token ids to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array, StepPlan
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import HIDDEN_STATES, PLAN, SLOTS
from tmcy.core.span import Span
from tmcy.core.tensor_map import TensorMap
from tmcy.models.keys import CHUNKS, EMBEDDINGS, Chunk
from tmcy.models.parallel import Whole


class InputProcessor:
    """Looks up each token of the step in its slot's history, then puts the caller's embeddings in place."""

    def __init__(
        self, part: Whole, table: Array, history: Array, device: Device, arena: Arena, *, max_tokens: int
    ) -> None:
        self._part, self._table, self._history, self._device = part, table, history, device
        self._hidden = arena.empty((max_tokens, table.shape[1]), table.dtype)
        self._embeddings: dict[int, Sequence[Span]] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._embeddings.update(env[EMBEDDINGS])
        elif op is BatchOp.PREPARE:
            x = env[HIDDEN_STATES] = self._hidden[: len(env[PLAN].tokens)]
            self._part.embed(env[PLAN], self._history, self._table, out=x)
            for chunk in env[CHUNKS]:
                self._patch(x, chunk, env[PLAN])
            self._part.total(x)
        elif op is BatchOp.UNPREP:
            env[HIDDEN_STATES] = self._hidden
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._embeddings.pop(slot, None)

    def _patch(self, x: Array, chunk: Chunk, plan: StepPlan) -> None:
        for span in self._embeddings.get(chunk.slot, ()):
            start, end = span.overlap(chunk.position, chunk.end)
            tokens = chunk.tokens(start, end)
            if start < end and self._part.leads:
                self._device.copy(span.rows(start, end), out=x[tokens])
            elif start < end:
                self._part.embed_nothing(plan, tokens, self._history, self._table, out=x[tokens])
