"""Gemma 3 and the text of its multimodal sizes: four centred norms, GELU, and a window on five layers in six."""

from __future__ import annotations

from dataclasses import replace

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.attention import QkNorm
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.names import ModuleNames
from tmcy.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_NAMES = ModuleNames(
    "language_model.model", "language_model.lm_head", skipped=("vision_tower", "multi_modal_projector")
)


@family("Gemma3ForCausalLM", "gemma3_text")
def gemma3_text(config: DecoderConfig) -> ModelSpec:
    return _decoder(config, ModuleNames(), config.logit_cap())


@family("Gemma3ForConditionalGeneration", "gemma3")
def gemma3(config: DecoderConfig) -> ModelSpec:
    return _decoder(config, _NAMES, cap=0.0)


def _decoder(config: DecoderConfig, names: ModuleNames, cap: float) -> ModelSpec:
    config.defaults(**DEFAULTS, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    thetas = {"sliding_attention": config.positive("rope_local_base_freq", 1e4), "full_attention": 1e6}
    local, full = (
        config.attention(
            config.rope({"rope_theta": theta} | config.rope_fields(layer_type)),
            scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
            qk_norm=QkNorm(config.eps, centred=True),
            **config.biases("attention_bias", "attention_bias"),
        )
        for layer_type, theta in thetas.items()
    )
    ffn, norms = config.dense(activation="hidden_activation"), config.four_norms(centred=True)
    period = config.count("sliding_window_pattern", 6)
    windows = config.windows(config.window(), lambda layer: (layer + 1) % period != 0)
    layers = [LayerSpec(replace(local, window=window) if window else full, ffn, norms) for window in windows]
    head = {"norm": RMSNorm("norm", config.eps, centred=True), "cap": cap}
    return config.model(layers, names=names, embedding={"table_scale": config.hidden**0.5}, head=head)
