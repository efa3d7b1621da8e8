"""Drafters guess a sequence's next tokens. The target samples at each guess, and keeps those that it agrees with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tmcy.checkpoint import CheckpointError
from tmcy.core.speculative_config import METHODS, SpeculativeConfig
from tmcy.models.config import ModelConfig
from tmcy.models.drafters.dflash import DFlash, DFlashInput
from tmcy.models.drafters.dflash_config import read_dflash, read_dspark
from tmcy.models.drafters.draft_model import DraftModel, read_draft_model
from tmcy.models.drafters.drafter import Drafter, Target
from tmcy.models.drafters.eagle3 import Eagle3
from tmcy.models.drafters.eagle3_config import read_eagle3
from tmcy.models.drafters.lookup import Lookup
from tmcy.models.drafters.mtp import Mtp, read_mtp
from tmcy.models.weights.model_weights import ModelWeights

_READERS = {
    "draft_model": read_draft_model,
    "eagle3": read_eagle3,
    "dflash": read_dflash,
    "dspark": read_dspark,
    "mtp": read_mtp,
}
_DRAFTERS: dict[str, Callable[[ModelWeights, Target], Drafter]] = {
    "draft_model": DraftModel,
    "eagle3": Eagle3,
    "dflash": DFlash,
    "dspark": DFlash,
    "mtp": Mtp,
}


class DrafterCheckpoint(NamedTuple):
    directory: Path
    config: ModelConfig


def read_drafter(method: str, directory: Path, target: ModelConfig, target_directory: Path) -> DrafterCheckpoint:
    """A drafter that has weights. Raises CheckpointError if it does not fit the target."""
    try:
        return DrafterCheckpoint(directory, _READERS[method](directory, target, target_directory))
    except CheckpointError as error:
        raise CheckpointError(f"the {method} drafter cannot be used: {error}") from None


def with_draft_count(config: SpeculativeConfig, drafter: DrafterCheckpoint | None) -> SpeculativeConfig:
    """The config with its `num_speculative_tokens` set. Raises CheckpointError if the drafter cannot make that many."""
    asked, default = config.num_speculative_tokens, METHODS[config.method]
    if drafter and isinstance(front := drafter.config.spec.embedding, DFlashInput):
        default = min(default, front.max_drafts)
        if asked and asked > front.max_drafts:
            raise CheckpointError(
                f"the {config.method} drafter cannot make {asked} drafts a step: "
                f"the block_size of {drafter.directory} gives at most {front.max_drafts}"
            )
    return replace(config, num_speculative_tokens=asked or default)


def make_drafter(config: SpeculativeConfig, weights: ModelWeights | None, target: Target) -> Drafter:
    return Lookup(target) if weights is None else _DRAFTERS[config.method](weights, target)
