"""OLMo 3: norms after the blocks, QK norms over all heads, and a window on three layers in four."""

from __future__ import annotations

from dataclasses import replace

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.attention import QkNorm
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.spec import LayerSpec, ModelSpec, Norms


@family("Olmo3ForCausalLM", "olmo3")
def olmo3(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=2048, rms_norm_eps=1e-5, sliding_window=4096)
    local, full = (
        config.attention(
            config.rope({"rope_theta": 5e5} | config.rope_fields(layer_type)),
            qk_norm=QkNorm(config.eps, all_heads=True),
            **config.biases("attention_bias", "attention_bias"),
        )
        for layer_type in ("sliding_attention", "full_attention")
    )
    norms = Norms(
        after_mixer=RMSNorm("post_attention_layernorm", config.eps),
        after_ffn=RMSNorm("post_feedforward_layernorm", config.eps),
    )
    windows = config.windows(config.window(), lambda layer: layer % 4 != 3)
    return config.model([LayerSpec(replace(local, window=w) if w else full, config.dense(), norms) for w in windows])
