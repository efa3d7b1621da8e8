"""From token ids to the residual stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tmcy.backend.layouts import Array
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import HIDDEN_STATES, PLAN, SLOTS
from tmcy.core.span import Span
from tmcy.core.tensor_map import TensorMap
from tmcy.models.keys import CHUNKS, EMBEDDINGS, Chunk
from tmcy.models.transformer import Transformer


class InputProcessor:
    """Embeds the step's tokens, with the callers' input embeddings in their places.

    Args:
        leads: whether this rank has the callers' arrays.
    """

    def __init__(self, model: Transformer, history: Array, *, leads: bool) -> None:
        self._model, self._history, self._leads = model, history, leads
        self._embeddings: dict[int, Sequence[Span]] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._embeddings.update(env[EMBEDDINGS])
        elif op is BatchOp.PREPARE:
            given = [run for chunk in env[CHUNKS] for run in self._given(chunk)]
            env[HIDDEN_STATES] = self._model.embed(env[PLAN], self._history, given)
        elif op is BatchOp.UNPREP:
            env[HIDDEN_STATES] = self._model.residual
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._embeddings.pop(slot, None)

    def _given(self, chunk: Chunk) -> Iterator[tuple[slice, Array | None]]:
        for span in self._embeddings.get(chunk.slot, ()):
            start, end = span.overlap(chunk.position, chunk.end)
            if start < end:
                yield chunk.tokens(start, end), span.rows(start, end) if self._leads else None
