"""EAGLE-3 checkpoints as the authors' code, SpecForge, speculators and DeepSpec write them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from tmcy.checkpoint.fields import CheckpointError, Fields, read_json
from tmcy.checkpoint.files import StoredTensor, stored_tensors
from tmcy.core.checks import show
from tmcy.models.config import Architecture, ModelConfig
from tmcy.models.drafters.eagle3 import Eagle3Input
from tmcy.models.families import llama, qwen3
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.layers.attention import Attention
from tmcy.models.names import ModuleNames

_LAYER_FAMILIES = {"llama": llama.llama, "qwen3": qwen3.qwen3}
_OPTIONS = ("norm_before_fc", "fc_norm", "norm_output")


class _Names(ModuleNames):
    """The files have no "model." in front, and may call the first layer "midlayer"."""

    def published(self, name: str) -> str | None:
        name = re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))
        if name in ("d2t", "t2d") or name.startswith("verifier_"):
            return None
        return name if name.startswith("lm_head.") else f"model.{name}"


def read_eagle3(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    path = directory / "config.json"
    outer = Fields(read_json(path), str(path))
    names = f"{outer.get('architectures')} {outer.get('speculators_model_type')}".lower()
    if "eagle3" not in names and (outer.get("speculators_model_type") or outer.get("draft_vocab_size") is None):
        raise outer.error("this is no EAGLE-3 checkpoint; for a smaller model, use the method 'draft_model'")
    inner = Fields(outer.section("transformer_layer_config") or outer.values, str(path))
    if (kind := inner.get("model_type", "llama")) not in tuple(_LAYER_FAMILIES):
        raise outer.error(f"its layers are of the type {show(kind)}; these are supported: {', '.join(_LAYER_FAMILIES)}")
    if outer.get("quantization_config"):
        raise outer.error("a quantised EAGLE-3 head is not supported")
    fields = DecoderConfig(inner, Fields({}, ""), str(path), 0.0, multimodal=False)
    spec = _LAYER_FAMILIES[kind].read(fields)
    fields.refuse_unread_features()

    hidden, vocab = spec.embedding.hidden, target.shape.vocab
    stored = _stored(directory)
    has_table = "embed_tokens.weight" in stored
    if (width := outer.count("target_hidden_size", hidden)) != target.shape.hidden or not (
        has_table or hidden == width
    ):
        raise outer.error(f"it is for a model of width {width}, and the target's is {target.shape.hidden}")
    if spec.embedding.vocab != vocab:
        raise outer.error(f"it is for a vocabulary of {spec.embedding.vocab} ids, and the target has {vocab}")
    options = Fields(outer.section("eagle_config") | dict(outer.values), str(path))
    front = Eagle3Input(
        vocab,
        hidden,
        feature_layers=_feature_layers(outer, target.layers),
        feature_width=width,
        eps=fields.eps,
        has_table=has_table,
        norm_before_residual=options.flag("norm_before_residual"),
        **{name: options.flag(name) for name in _OPTIONS},
    )

    first, *later = spec.layers
    assert isinstance(first.mixer, Attention)
    first = replace(first, mixer=replace(first.mixer, inputs=2 * hidden), norms=replace(first.norms, before_mixer=None))
    own_vocab = outer.count("draft_vocab_size", vocab, maximum=vocab)
    head = replace(spec.head, tied=False, vocab=own_vocab)
    if own_vocab < vocab:
        head = replace(head, target_ids=_target_ids(outer, stored, own_vocab, vocab), target_vocab=vocab)
    spec = replace(spec, embedding=front, layers=(first, *later), head=head, names=_Names())
    return ModelConfig(Architecture("EAGLE-3", spec.names), spec, replace(target.shape, hidden=hidden), (), None)


def _stored(directory: Path) -> dict[str, StoredTensor]:
    """Nothing for a directory without weights: loading reports that, if they are to come from files at all."""
    if not any(directory.glob("*.safetensors")):
        return {}
    return {name.removeprefix("model."): tensor for name, tensor in stored_tensors(directory).items()}


def _feature_layers(config: Fields, layers: int) -> tuple[int, ...]:
    """The target's layers whose inputs it reads. Two of the forms name the layers whose outputs those are."""
    key = "eagle_aux_hidden_state_layer_ids"
    forms = (config.get(key), 0), (config.section("eagle_config").get(key), 1), (config.get("target_layer_ids"), 1)
    listed, offset = next((form for form in forms if form[0]), ([2, layers // 2, layers - 3], 0))
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise config.error(f"its layer ids must be a list of integers, not {show(listed)}")
    found = tuple(layer + offset for layer in listed)
    if len(set(found)) < len(found) or not all(0 <= layer <= layers for layer in found):
        raise config.error(f"it reads the inputs of layers {show(found)}, and the target has {layers} layers")
    return found


def _target_ids(config: Fields, stored: dict[str, StoredTensor], own_vocab: int, vocab: int) -> tuple[int, ...]:
    """Draft id i stands for the target's i + d2t[i]. Random weights have no files, and keep the first ids."""
    if not stored:
        return tuple(range(own_vocab))
    if "d2t" not in stored or stored["d2t"].shape != (own_vocab,) or stored["d2t"].format not in ("I32", "I64"):
        raise CheckpointError(
            f"{config.origin} has a draft_vocab_size of {own_vocab}, but no d2t of that size and of integers"
        )
    ids = np.arange(own_vocab) + stored["d2t"].mapped().astype(np.int64)
    if not (ids.min() >= 0 and ids.max() < vocab):
        raise CheckpointError(f"d2t names ids outside the target's vocabulary of {vocab}")
    return tuple(ids.tolist())
