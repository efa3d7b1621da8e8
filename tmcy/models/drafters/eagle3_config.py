"""EAGLE-3 checkpoints as the authors' code, SpecForge, speculators and DeepSpec write them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tmcy.checkpoint.fields import Fields
from tmcy.models.config import ModelConfig
from tmcy.models.drafters.context_attention import ContextAttention
from tmcy.models.drafters.eagle3 import Eagle3Input
from tmcy.models.drafters.feature_checkpoint import FeatureCheckpoint
from tmcy.models.families import llama, qwen3
from tmcy.models.layers.attention import Attention
from tmcy.models.spec import LayerSpec

_LAYER_FAMILIES = {"llama": llama.llama, "qwen3": qwen3.qwen3}
_OPTIONS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def _with_window(layer: LayerSpec, window: int) -> LayerSpec:
    assert isinstance(layer.mixer, Attention)
    return replace(layer, mixer=replace(layer.mixer, window=window))


def read_eagle3(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    config = FeatureCheckpoint(directory, target)
    is_original = config.get("draft_vocab_size") is not None and not config.get("speculators_model_type")
    if "eagle3" not in config.kind and not is_original:
        raise config.error("this is no EAGLE-3 checkpoint; the other methods are 'dflash', 'dspark' and 'draft_model'")
    kind, fields = config.layer_config("llama")
    spec = _LAYER_FAMILIES[kind].read(fields)
    if fields.get("layer_types"):  # speculators gives Llama's layers a window too
        spec = replace(spec, layers=tuple(map(_with_window, spec.layers, fields.windows(fields.window()))))
    fields.refuse_unread_features()

    section = config.section("eagle_config")
    forms = (config.get(_LAYER_IDS), 0), (section.get(_LAYER_IDS), 1), (config.get("target_layer_ids"), 1)
    layer_ids, offset = next((form for form in forms if form[0]), ([2, target.layers // 2, target.layers - 3], 0))
    options = Fields(section | dict(config.values), config.origin)
    inputs = config.feature_input(spec, layer_ids, offset)
    inputs.update((key, options.flag(key)) for key in _OPTIONS)
    front = Eagle3Input(**inputs)

    first, *later = spec.layers
    assert isinstance(first.mixer, Attention)
    mixer, norms = replace(first.mixer, inputs=2 * front.hidden), replace(first.norms, before_mixer=None)
    layers = replace(first, mixer=mixer if later else ContextAttention(**vars(mixer)), norms=norms), *later
    return config.model_config("EAGLE-3", replace(spec, embedding=front, layers=layers, head=config.head(spec)))
