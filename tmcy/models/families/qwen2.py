"""Qwen2 and Qwen2.5, with biases on queries, keys and values, and the mixture of experts of Qwen1.5 and Qwen2."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tmcy.core.checks import show
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.experts import Experts
from tmcy.models.spec import FFN, LayerSpec, ModelSpec

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


@family("Qwen2ForCausalLM", "qwen2")
def qwen2(config: DecoderConfig) -> ModelSpec:
    config.defaults(**DEFAULTS, num_key_value_heads=32)
    attention, ffn, norms = config.attention(config.rope(), qkv_bias=True), config.dense(), config.pre_norms()
    return config.model([LayerSpec(replace(attention, window=window), ffn, norms) for window in upper_windows(config)])


@family("Qwen2MoeForCausalLM", "qwen2_moe")
def qwen2_moe(config: DecoderConfig) -> ModelSpec:
    config.defaults(**DEFAULTS, num_key_value_heads=16, qkv_bias=True, shared_expert_intermediate_size=5632)
    attention, norms = config.attention(config.rope(), qkv_bias=config.flag("qkv_bias")), config.pre_norms()
    bound = config.count("max_window_layers", 0, minimum=0)
    windows = config.windows(config.window(default=False), lambda layer: layer < bound and layer % 2 == 0)
    shared = config.dense("shared_expert_intermediate_size", module="shared_expert")
    ffns = sparse_ffns(config, shared=shared, shared_gate="shared_expert_gate")
    return config.model([LayerSpec(replace(attention, window=w), f, norms) for w, f in zip(windows, ffns, strict=True)])


def upper_windows(config: DecoderConfig) -> list[int]:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    bound = config.count("max_window_layers", 0, minimum=0)
    return config.windows(config.window(default=False), lambda layer: layer >= bound)


def sparse_ffns(config: DecoderConfig, **settings: Any) -> list[FFN]:
    """Experts in every `decoder_sparse_step`th layer but the `mlp_only_layers`. `settings` go to `Experts`."""
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.error(f"mlp_only_layers must be a list of layer numbers, not {show(dense)}")
    routing = config.routing("num_local_experts", "num_experts", renormalize=config.flag("norm_topk_prob"))
    experts = Experts(routing, config.dense("moe_intermediate_size", module="experts"), **settings)
    return [config.dense() if (layer + 1) % step or layer in dense else experts for layer in range(config.layers)]
