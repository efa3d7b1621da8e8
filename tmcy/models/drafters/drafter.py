"""What a drafter is, and what it is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from tmcy.backend.draft_ops import DraftOps
from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.layouts import Array, SlotState
from tmcy.core.tensor_map import TensorMap
from tmcy.models.transformer import LayerHooks, Transformer
from tmcy.models.weights.model_weights import ModelWeights


@dataclass(frozen=True)
class Target:
    """The model that a drafter drafts for, and the engine's parts that they share.

    Attributes:
        next_ids: `state.history` shifted by one, so that each position has the id that follows it.
        max_samples: the most rows of logits in a step, which bounds its sequences × (1 + drafts).
    """

    weights: ModelWeights
    model: Transformer
    state: SlotState
    next_ids: Array
    sampling_ops: SamplingOps
    draft_ops: DraftOps
    device: Device
    arena: Arena
    max_drafts: int
    max_samples: int


class Drafter(Protocol):
    """Runs at the end of a step, inside its graph.

    Attributes:
        model: its own layers, whose caches the engine keeps beside the target's; or None.
        layer_hooks: its only way to read the target's residual stream.
    """

    model: Transformer | None
    layer_hooks: LayerHooks

    def draft(self, count: int, env: TensorMap) -> None:
        """Write `count` drafts after each sequence's newest token.

        One that has a `model` is called at every step, with 0 too, since its cache must keep up.
        """
