"""gpt-oss: attention sinks, a short window on alternate layers, and experts with biases and a clamped activation."""

from __future__ import annotations

from dataclasses import replace

from tmcy.backend.model_ops import Activation
from tmcy.core.checks import show
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.dense import Dense
from tmcy.models.layers.experts import Experts
from tmcy.models.spec import LayerSpec, ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@family("GptOssForCausalLM", "gpt_oss")
def gpt_oss(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_DEFAULTS)
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config.defaults(rope_parameters=_YARN)
    for key, value in ("swiglu_alpha", 1.702), ("swiglu_limit", 7.0):
        if config.get(key, value) != value:
            raise config.error(f"{key} {show(config.get(key))} is not supported; only {value} is")
    attention = config.attention(config.rope(), sinks=True, **config.biases("attention_bias", "attention_bias"))
    experts = Experts(
        config.routing("num_local_experts", "num_experts", renormalize=True),
        Dense(config.width("intermediate_size"), Activation.CLAMPED_SWIGLU, bias=True, module="experts"),
        router="router",
        router_bias=True,
        interleaved=True,
    )
    windows = config.windows(config.window(), lambda layer: layer % 2 == 0)
    return config.model(
        [LayerSpec(replace(attention, window=window), experts, config.pre_norms()) for window in windows]
    )
