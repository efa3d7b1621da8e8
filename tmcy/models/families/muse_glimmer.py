"""The text of Muse Glimmer: gated attention, four centred norms, and windows with RoPE on three layers in four."""

from __future__ import annotations

from dataclasses import replace

from tmcy.core.checks import show
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.attention import QkNorm
from tmcy.models.names import ModuleNames
from tmcy.models.spec import LayerSpec, ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}
_VISION = ("vision_tower", "vision_adapter", "vision_projection")


@family("MuseGlimmerForConditionalGeneration", "muse_glimmer")
def muse_glimmer(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_DEFAULTS)

    def is_local(layer: int) -> bool:
        return (config.layers - 1 - layer) % 4 != 0

    theta = config.rope_fields().get("rope_theta", 10000.0)
    thetas = config.per_layer("layer_rope_theta") or [theta if is_local(layer) else 0 for layer in range(config.layers)]
    if others := [value for value in thetas if value not in (0, theta)]:
        raise config.error(f"layer_rope_theta may hold only 0 and rope_theta, not {show(others[0])}")
    attention = config.attention(
        config.rope(),
        scale=config.positive("qk_scale_factor", 3.87) * config.head_dim**-0.5,
        qk_norm=QkNorm(config.eps, weighted=False),
        gate="gate_proj",
        **config.biases("attention_bias", "attention_bias"),
    )
    ffn = config.dense(activation="hidden_activation")
    norms = config.four_norms(centred=True, post_eps=config.positive("post_norm_eps", 1e-8))
    layers = [
        LayerSpec(replace(attention, window=window, rope=attention.rope if turns else None), ffn, norms)
        for turns, window in zip(thetas, config.windows(config.window(), is_local), strict=True)
    ]
    scale, cap = config.positive("output_multiplier", 26**-0.5), config.positive("final_logit_softcapping", 20.0)
    names = ModuleNames("model.language_model", skipped=_VISION)
    return config.model(layers, names=names, embedding={"norm_eps": config.eps}, head={"scale": scale, "cap": cap})
