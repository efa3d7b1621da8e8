"""Phi-3, Phi-3.5 and Phi-4: fused projections, LongRoPE, and RoPE on part of a head."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.spec import LayerSpec, ModelSpec


@family("Phi3ForCausalLM", "phi3")
def phi3(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    rope = config.rope_fields()
    if rope.get("rope_type") in ("su", "yarn"):  # LongRoPE's names in the first releases
        rope["rope_type"] = "longrope"
    attention = config.attention(config.rope(rope, partial=True), window=config.window(), qkv=("qkv_proj",))
    layer = LayerSpec(attention, config.dense(gate_up=("gate_up_proj",)), config.pre_norms())
    return config.model([layer] * config.layers)
