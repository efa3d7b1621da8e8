"""Drafts from a request's own tokens."""

from __future__ import annotations

from tmcy.core.keys import ROWS
from tmcy.core.tensor_map import TensorMap
from tmcy.models.drafters.drafter import Target
from tmcy.models.transformer import LayerHooks, Transformer


class Lookup:
    """Finds the longest earlier occurrence of the sequence's end, and drafts what followed it."""

    model: Transformer | None = None
    layer_hooks: LayerHooks = {}

    def __init__(self, target: Target) -> None:
        self._ops, self._state = target.draft_ops, target.state

    def draft(self, count: int, env: TensorMap) -> None:
        self._ops.look_up(env[ROWS], self._state, count)
