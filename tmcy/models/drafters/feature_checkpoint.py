"""What the checkpoints of EAGLE-3 and DFlash have in common, in all the forms that their trainers write."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tmcy.checkpoint.fields import Fields, read_json
from tmcy.checkpoint.files import StoredTensor, stored_tensors
from tmcy.core.checks import show
from tmcy.models.config import Architecture, ModelConfig
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.heads import LMHead
from tmcy.models.names import ModuleNames
from tmcy.models.spec import ModelSpec

_LAYER_TYPES = ("llama", "qwen3")


class _Names(ModuleNames):
    """The files have no "model." in front, and may call the first layer "midlayer"."""

    def published(self, name: str) -> str | None:
        name = re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))
        if name in ("d2t", "t2d") or name.startswith(("verifier_", "confidence_head.")):
            return None
        return name if name.startswith("lm_head.") else f"model.{name}"


class FeatureCheckpoint(Fields):
    """The fields of its config.json. Methods raise CheckpointError for a drafter that does not fit the target.

    Attributes:
        kind: what it calls itself, in lower case.
    """

    def __init__(self, directory: Path, target: ModelConfig) -> None:
        super().__init__(read_json(directory / "config.json"), str(directory / "config.json"))
        self.kind = f"{self.get('architectures')} {self.get('speculators_model_type')}".lower()
        self._target = target
        self._stored: dict[str, StoredTensor] = {}
        if any(directory.glob("*.safetensors")):  # loading reports their lack, unless the weights are to be random
            self._stored = {name.removeprefix("model."): tensor for name, tensor in stored_tensors(directory).items()}

    def layer_config(self, default_type: str) -> tuple[str, DecoderConfig]:
        """The type of its layers, and their fields, which speculators keeps in a section."""
        inner = Fields(self.section("transformer_layer_config") or self.values, self.origin)
        if (kind := inner.get("model_type", default_type)) not in _LAYER_TYPES:
            raise self.error(f"its layers are of the type {show(kind)}; these are supported: {', '.join(_LAYER_TYPES)}")
        if self.get("quantization_config"):
            raise self.error("a quantised drafter of this kind is not supported")
        return kind, DecoderConfig(inner, Fields({}, ""), self.origin, 0.0, multimodal=False)

    def feature_input(self, spec: ModelSpec, layer_ids: Any, offset: int) -> dict[str, Any]:
        """The fields of a `FeatureInput`. `offset` is 1 where the ids name the layers whose outputs it reads."""
        hidden, target, has_table = spec.embedding.hidden, self._target, "embed_tokens.weight" in self._stored
        for width in self.count("target_hidden_size", hidden), target.shape.hidden if has_table else hidden:
            if width != target.shape.hidden:
                raise self.error(f"it is for a model of width {width}, and the target's is {target.shape.hidden}")
        if (vocab := spec.embedding.vocab) != target.shape.vocab:
            raise self.error(f"it is for a vocabulary of {vocab} ids, and the target has {target.shape.vocab}")
        if (layers := self.count("num_target_layers", target.layers)) != target.layers:
            raise self.error(f"it is for a model of {layers} layers, and the target has {target.layers}")
        if not isinstance(layer_ids, list) or any(type(layer) is not int for layer in layer_ids):
            raise self.error(f"its layer ids must be a list of integers, not {show(layer_ids)}")
        found = tuple(layer + offset for layer in layer_ids)
        if len(set(found)) < len(found) or not all(0 <= layer <= layers for layer in found):
            raise self.error(f"it reads the inputs of layers {show(found)}, and the target has {layers} layers")
        return {
            "vocab": vocab,
            "hidden": hidden,
            "feature_layers": found,
            "feature_width": target.shape.hidden,
            "eps": spec.head.norm.eps,
            "has_table": has_table,
        }

    def head(self, spec: ModelSpec) -> LMHead:
        """Its own, which may know only some of the target's ids; or without one, the target's."""
        vocab = self._target.shape.vocab
        own_vocab = self.count("draft_vocab_size", vocab, maximum=vocab)
        head = replace(spec.lm_head, tied=False, vocab=own_vocab)
        if own_vocab < vocab:
            return replace(head, target_ids=self._target_ids(own_vocab, vocab), target_vocab=vocab)
        fits = spec.embedding.hidden == self._target.shape.hidden
        return replace(head, borrowed=fits and "lm_head.weight" not in self._stored)

    def model_config(self, name: str, spec: ModelSpec) -> ModelConfig:
        spec, shape = replace(spec, names=_Names()), replace(self._target.shape, hidden=spec.embedding.hidden)
        return ModelConfig(Architecture(name, spec.names), spec, shape, (), None)

    def _target_ids(self, own_vocab: int, vocab: int) -> tuple[int, ...]:
        """Draft id i stands for the target's i + d2t[i]. Random weights have no files, and keep the first ids."""
        if not self._stored:
            return tuple(range(own_vocab))
        offsets = self._stored.get("d2t")
        if offsets is None or offsets.shape != (own_vocab,) or offsets.format not in ("I32", "I64"):
            raise self.error(f"it has a draft_vocab_size of {own_vocab}, but no d2t of that size and of integers")
        ids = np.arange(own_vocab) + offsets.mapped().astype(np.int64)
        if not (ids.min() >= 0 and ids.max() < vocab):
            raise self.error(f"d2t names ids outside the target's vocabulary of {vocab}")
        return tuple(ids.tolist())
