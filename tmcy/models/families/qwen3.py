"""Qwen3, which norms each query and key head; its mixture of experts; and the text of Qwen3-VL, dense or not."""

from __future__ import annotations

from dataclasses import replace

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.families.qwen2 import DEFAULTS, sparse_ffns, upper_windows
from tmcy.models.layers.attention import Attention, QkNorm
from tmcy.models.names import ModuleNames
from tmcy.models.rope import RopeConfig
from tmcy.models.spec import LayerSpec, ModelSpec

_VL_NAMES = ModuleNames("model.language_model", skipped=("visual",))


@family("Qwen3ForCausalLM", "qwen3")
def qwen3(config: DecoderConfig) -> ModelSpec:
    config.defaults(**DEFAULTS, num_key_value_heads=32, head_dim=128)
    attention, ffn, norms = _attention(config, config.rope()), config.dense(), config.pre_norms()
    return config.model([LayerSpec(replace(attention, window=window), ffn, norms) for window in upper_windows(config)])


@family("Qwen3MoeForCausalLM", "qwen3_moe")
def qwen3_moe(config: DecoderConfig) -> ModelSpec:
    config.defaults(**DEFAULTS, num_key_value_heads=4)
    attention, norms = _attention(config, config.rope()), config.pre_norms()
    layers = zip(config.windows(config.window(default=False)), sparse_ffns(config), strict=True)
    return config.model([LayerSpec(replace(attention, window=window), ffn, norms) for window, ffn in layers])


@family("Qwen3VLForConditionalGeneration", "qwen3_vl")
def qwen3_vl(config: DecoderConfig) -> ModelSpec:
    """A text token has the same position on all three axes of multimodal RoPE, which is then plain RoPE."""
    config.defaults(max_position_embeddings=128000, num_key_value_heads=32, head_dim=128, rope_theta=5e5)
    rope = config.rope(config.rope_fields() | {"mrope_section": None})
    layer = LayerSpec(_attention(config, rope), config.dense(), config.pre_norms())
    return config.model([layer] * config.layers, names=_VL_NAMES)


@family("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")
def qwen3_vl_moe(config: DecoderConfig) -> ModelSpec:
    """Its routers always renormalise."""
    config.defaults(max_position_embeddings=128000, num_key_value_heads=16, rope_theta=5e5)
    attention = _attention(config, config.rope(config.rope_fields() | {"mrope_section": None}))
    layers = [
        LayerSpec(attention, ffn, config.pre_norms()) for ffn in sparse_ffns(config.changed({"norm_topk_prob": True}))
    ]
    return config.model(layers, names=_VL_NAMES)


def _attention(config: DecoderConfig, rope: RopeConfig) -> Attention:
    return config.attention(rope, qk_norm=QkNorm(config.eps), **config.biases("attention_bias", "attention_bias"))
