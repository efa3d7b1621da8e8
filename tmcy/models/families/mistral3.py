"""Ministral 3, and the text of Mistral 3, which puts a vision tower before Mistral or Ministral 3."""

from __future__ import annotations

from dataclasses import replace

from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.families.mistral import mistral
from tmcy.models.names import ModuleNames
from tmcy.models.spec import LayerSpec, ModelSpec

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_NAMES = ModuleNames(
    "language_model.model", "language_model.lm_head", skipped=("vision_tower", "multi_modal_projector")
)


@family("Ministral3ForCausalLM", "ministral3")
def ministral3(config: DecoderConfig) -> ModelSpec:
    """Mistral whose queries grow with their position. The config keeps that among RoPE's parameters."""
    config.defaults(max_position_embeddings=262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config.defaults(rope_parameters=_YARN)
    rope = config.rope_fields()
    growth, fields = (0.0, 1), Fields(dict(rope), f"{config.origin}, RoPE")
    if rope.pop("llama_4_scaling_beta", None):
        growth = fields.positive("llama_4_scaling_beta"), fields.count("original_max_position_embeddings")
    attention = config.attention(config.rope(rope), window=config.window(), query_growth=growth)
    return config.model([LayerSpec(attention, config.dense(), config.pre_norms())] * config.layers)


@family("Mistral3ForConditionalGeneration", "mistral3")
def mistral3(config: DecoderConfig) -> ModelSpec:
    config.defaults(tie_word_embeddings=True)
    kind = config.get("model_type", "mistral")
    if kind not in ("mistral", "ministral3"):
        raise config.error(
            f"the model_type {show(kind)} of text_config is not supported; these are: mistral, ministral3"
        )
    return replace((mistral if kind == "mistral" else ministral3).read(config), names=_NAMES)
