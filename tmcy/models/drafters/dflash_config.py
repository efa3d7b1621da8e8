"""DFlash and DSpark checkpoints as z-lab, SpecForge, speculators and DeepSpec write them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show
from tmcy.models.config import ModelConfig
from tmcy.models.drafters.context_attention import ContextAttention
from tmcy.models.drafters.dflash import DFlashInput
from tmcy.models.drafters.feature_checkpoint import FeatureCheckpoint
from tmcy.models.drafters.markov import MarkovHead
from tmcy.models.families.decoder_config import MAX_WIDTH, DecoderConfig
from tmcy.models.layers.attention import QkNorm
from tmcy.models.spec import LayerSpec, ModelSpec

_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "use_swa": (False,),
}
"""Settings that change the drafts, with the values that are implemented."""


def read_dflash(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    return _read(FeatureCheckpoint(directory, target), "DFlash")


def read_dspark(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    return _read(FeatureCheckpoint(directory, target), "DSpark")


def _read(config: FeatureCheckpoint, wanted: str) -> ModelConfig:
    options = Fields(dict(config.values) | config.section("dflash_config"), config.origin)
    _check_kind(config, options, wanted)
    spec = _decoder(*config.layer_config("qwen3"), options)

    by_speculators = config.get("speculators_model_type") is not None
    key, offset = ("aux_hidden_state_layer_ids", 0) if by_speculators else ("target_layer_ids", 1)
    if not options.get(key):
        raise config.error(f"{key} is missing")
    inputs, head = config.feature_input(spec, options.get(key), offset), config.head(spec)
    from_anchor = options.flag("sample_from_anchor", wanted == "DSpark" and not by_speculators)
    rank = options.count("markov_rank", minimum=0, maximum=MAX_WIDTH) if wanted == "DSpark" else 0
    front = DFlashInput(
        **inputs,
        raw_table=by_speculators,
        mask_id=options.count("mask_token_id", minimum=0, maximum=spec.embedding.vocab - 1),
        max_drafts=options.count("block_size", minimum=2 - from_anchor) - (not from_anchor),
        from_anchor=from_anchor,
        markov=MarkovHead(rank, spec.embedding.vocab, head.vocab or spec.embedding.vocab) if rank else None,
    )
    return config.model_config(wanted, replace(spec, embedding=front, head=head))


def _check_kind(config: FeatureCheckpoint, options: Fields, wanted: str) -> None:
    if "dflash2" in config.kind:
        raise config.error("this is a DFlash2 checkpoint, which is not supported")
    is_dspark = "dspark" in config.kind or options.get("markov_rank")
    if not is_dspark and "dflash" not in config.kind:
        raise config.error(f"this is no {wanted} checkpoint; the other methods are 'eagle3' and 'draft_model'")
    if (found := "DSpark" if is_dspark else "DFlash") != wanted:
        raise config.error(f"this is a {found} checkpoint; use the method {found.lower()!r}")
    for key, values in _ONLY_VALUES.items():
        if options.get(key, values[0]) not in values:
            raise config.error(f"{key} {show(options.get(key))} is not supported")


def _decoder(kind: str, fields: DecoderConfig, options: Fields) -> ModelSpec:
    """Qwen3's layers, even under a Llama config. Unless it says otherwise, only those with a window are causal."""
    if kind == "qwen3":
        fields.defaults(num_key_value_heads=32, head_dim=128)
    attention = fields.attention(
        fields.rope(), qk_norm=QkNorm(fields.eps), **fields.biases("attention_bias", "attention_bias")
    )
    layers = []
    for window in fields.windows(fields.window(), lambda layer: False):
        causal = bool(window) and not options.flag("sliding_window_non_causal")
        causal = options.flag("causal", options.flag("is_causal", causal))
        mixer = ContextAttention(**vars(replace(attention, window=window, bidirectional=not causal)))
        layers.append(LayerSpec(mixer, fields.dense(), fields.pre_norms()))
    spec = fields.model(layers, head={"cap": fields.logit_cap()})
    fields.changed({"is_causal": None}).refuse_unread_features()
    return spec
