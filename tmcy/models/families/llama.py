"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.spec import LayerSpec, ModelSpec


@family("LlamaForCausalLM", "llama")
def llama(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=2048)
    attention = config.attention(config.rope(), **config.biases("attention_bias", "attention_bias"))
    layer = LayerSpec(attention, config.dense(bias=config.flag("mlp_bias")), config.pre_norms())
    return config.model([layer] * config.layers)
