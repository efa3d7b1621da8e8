"""From token ids to the residual stream."""

from __future__ import annotations

from collections.abc import Iterator

from tmcy.backend.layouts import Array, Row
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import HIDDEN_STATES, HOST_ROWS, NEW_REQUESTS, PLANS, SLOTS, NewRequest
from tmcy.core.tensor_map import TensorMap
from tmcy.models.lora.selector import MODEL_OPS
from tmcy.models.transformer import Transformer


class InputProcessor:
    """Embeds the step's tokens, with the callers' input embeddings in their places. An image encoder would go here."""

    def __init__(self, model: Transformer, history: Array) -> None:
        self._model, self._history = model, history
        self._requests: dict[int, NewRequest] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._requests.update((new.slot, new) for new in env[NEW_REQUESTS] if new.spec.embedding_ranges)
        elif op is BatchOp.PREPARE:
            rows = [row for row in env[HOST_ROWS] if row.slot in self._requests]
            given = [run for row in rows for run in self._input_embeddings(row)]
            env[HIDDEN_STATES] = self._model.embed(env[PLANS][0], self._history, given, env[MODEL_OPS])
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._requests.pop(slot, None)

    def _input_embeddings(self, row: Row) -> Iterator[tuple[slice, Array | None]]:
        """Runs of the row's tokens, with their embeddings if this rank has them."""
        _, spec, state = self._requests[row.slot]
        for index, (start, end) in enumerate(spec.embedding_ranges):
            start, end = max(start, row.position), min(end, row.end)
            if start < end:
                yield row.tokens(start, end), state.embeddings[index].rows(start, end) if state.embeddings else None
