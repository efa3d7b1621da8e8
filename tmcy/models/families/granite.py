"""Granite: Llama with multipliers on the embeddings, the attention scores, the residual branches and the logits."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.spec import LayerSpec, ModelSpec


@family("GraniteForCausalLM", "granite")
def granite(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=2048)
    scale, biases = config.positive("attention_multiplier", 1.0), config.biases("attention_bias", "attention_bias")
    layer = LayerSpec(
        config.attention(config.rope(), scale=scale, **biases),
        config.dense(bias=config.flag("mlp_bias")),
        config.pre_norms(),
        residual_scale=config.positive("residual_multiplier", 1.0),
    )
    return config.model(
        [layer] * config.layers,
        embedding={"stream_scale": config.positive("embedding_multiplier", 1.0)},
        head={"scale": 1 / config.positive("logits_scaling", 1.0)},
    )
