"""SmolLM3: Llama without RoPE in every fourth layer."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.spec import LayerSpec, ModelSpec


@family("SmolLM3ForCausalLM", "smollm3")
def smollm3(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    interval = config.count("no_rope_layer_interval", 4)
    has_rope = config.per_layer("no_rope_layers") or [(layer + 1) % interval for layer in range(config.layers)]
    windows = config.windows(config.window(default=False), lambda layer: not has_rope[layer])
    rope, biases = config.rope(), config.biases("attention_bias", "attention_bias")
    ffn, norms = config.dense(bias=config.flag("mlp_bias")), config.pre_norms()
    return config.model(
        [
            LayerSpec(config.attention(rope if turns else None, window=window, **biases), ffn, norms)
            for turns, window in zip(has_rope, windows, strict=True)
        ]
    )
