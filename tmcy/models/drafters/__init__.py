"""Drafters guess a sequence's next tokens. The target samples at each guess, and keeps those that it agrees with."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tmcy.checkpoint import CheckpointError
from tmcy.core.speculative_config import SpeculativeConfig
from tmcy.models.config import ModelConfig
from tmcy.models.drafters.draft_model import DraftModel, read_draft_model
from tmcy.models.drafters.drafter import Drafter, Target
from tmcy.models.drafters.eagle3 import Eagle3
from tmcy.models.drafters.eagle3_config import read_eagle3
from tmcy.models.drafters.lookup import Lookup
from tmcy.models.weights.model_weights import ModelWeights

_READERS = {"draft_model": read_draft_model, "eagle3": read_eagle3}
_DRAFTERS: dict[str, Callable[[ModelWeights, Target], Drafter]] = {"draft_model": DraftModel, "eagle3": Eagle3}


def read_drafter(method: str, directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    """The config of a drafter that has weights. Raises CheckpointError if it does not fit the target."""
    try:
        return _READERS[method](directory, target, target_directory)
    except CheckpointError as error:
        raise CheckpointError(f"the {method} drafter cannot be used: {error}") from None


def make_drafter(config: SpeculativeConfig, weights: ModelWeights | None, target: Target) -> Drafter:
    return Lookup(target) if weights is None else _DRAFTERS[config.method](weights, target)
