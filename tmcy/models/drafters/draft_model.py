"""Drafts from a smaller model with the same tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tmcy.backend.layouts import StepPlan
from tmcy.checkpoint.fields import CheckpointError, read_json
from tmcy.core.keys import PLANS
from tmcy.core.tensor_map import TensorMap
from tmcy.models.config import ModelConfig, read_config
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.passes import DraftPasses
from tmcy.models.layers.deltanet import DeltaNet
from tmcy.models.transformer import LayerHooks, Transformer
from tmcy.models.weights.model_weights import ModelWeights

_MOST_PADDING_IDS = 1024
"""A larger model of one tokenizer may pad its vocabulary further, by up to this many ids."""


class DraftModel:
    """The model follows the target through the step's own tokens, and then decodes ahead of it."""

    layer_hooks: LayerHooks = {}

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        self._passes, self._history = DraftPasses(weights, target), target.state.history
        self.model: Transformer | None = self._passes.model

    def draft(self, count: int, env: TensorMap) -> None:
        self._forward(env[PLANS])
        for index in range(count):
            plans = self._passes.plan(env, count, index=index, shift=0)
            self._forward(plans)
            self._passes.sample(self._passes.logits(len(plans[0].samples)), plans[0].samples, env)

    def _forward(self, plans: Sequence[StepPlan]) -> None:
        model = self._passes.model
        model.forward(model.embed(plans[0], self._history), plans)


def read_draft_model(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    config = read_config(directory, dtype=target.shape.dtype.name, kv_bits=target.shape.kv_bits)
    if any(isinstance(layer.mixer, DeltaNet) for layer in config.spec.layers):
        raise CheckpointError(f"{directory} has recurrent layers, which cannot draft; Qwen3.5 has the method 'mtp'")
    own, wanted = config.shape.vocab, target.shape.vocab
    if not 0 <= wanted - own <= _MOST_PADDING_IDS:
        raise CheckpointError(f"{directory} has a vocabulary of {own} ids, and the target one of {wanted}")
    files = [folder / "tokenizer.json" for folder in (directory, target_directory)]
    if all(file.is_file() for file in files):
        ours, theirs = (read_json(file).get("model", {}).get("vocab") for file in files)
        if ours != theirs:
            raise CheckpointError(f"{files[0]} has other tokens than the target's tokenizer")
    if own == wanted:
        return config
    head = replace(config.spec.lm_head, target_ids=tuple(range(own)), target_vocab=wanted)
    return replace(config, spec=replace(config.spec, head=head))
