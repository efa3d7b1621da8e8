"""Mistral, which may have a sliding window, and its mixture of experts."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.experts import Experts
from tmcy.models.names import ModuleNames
from tmcy.models.spec import FFN, LayerSpec, ModelSpec


@family("MistralForCausalLM", "mistral")
def mistral(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return config.model(_layers(config, config.dense()))


@family("MixtralForCausalLM", "mixtral")
def mixtral(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
    experts = Experts(
        config.routing("num_local_experts", "num_experts", renormalize=config.flag("norm_topk_prob", True)),
        config.dense(module="experts", gate_up=("w1", "w3"), down="w2"),
        module="block_sparse_moe",
    )
    return config.model(_layers(config, experts), names=ModuleNames(renamed=((".mlp.", ".block_sparse_moe."),)))


def _layers(config: DecoderConfig, ffn: FFN) -> list[LayerSpec]:
    rope, norms = config.rope(), config.pre_norms()
    return [LayerSpec(config.attention(rope, window=window), ffn, norms) for window in config.windows(config.window())]
