"""Gemma 4, dense or with experts, and the text of its multimodal models. Full-attention layers have larger heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show
from tmcy.models.families.decoder_config import MAX_VOCAB, MAX_WIDTH, DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.families.gemma3 import DEFAULTS
from tmcy.models.layers.attention import Attention, QkNorm
from tmcy.models.layers.dense import Dense
from tmcy.models.layers.dense_and_experts import DenseAndExperts
from tmcy.models.layers.experts import Experts
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.layers.per_layer_inputs import MODULES, PerLayerEmbedding, PerLayerInput
from tmcy.models.names import ModuleNames
from tmcy.models.spec import FFN, LayerSpec, ModelSpec

_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_ENCODERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")


@family("Gemma4ForCausalLM", "gemma4_text")
def gemma4_text(config: DecoderConfig) -> ModelSpec:
    config.defaults(sliding_window=512, hidden_size_per_layer_input=256)
    return _decoder(config, ModuleNames())


@family("Gemma4ForConditionalGeneration", "gemma4")
def gemma4(config: DecoderConfig) -> ModelSpec:
    config.defaults(sliding_window=512, hidden_size_per_layer_input=256)
    return _decoder(config, ModuleNames("model.language_model", skipped=_ENCODERS))


@family("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
def gemma4_unified(config: DecoderConfig) -> ModelSpec:
    config.defaults(sliding_window=1024, max_position_embeddings=262144)
    return _decoder(config, ModuleNames("model.language_model", skipped=_ENCODERS))


def _decoder(config: DecoderConfig, names: ModuleNames) -> ModelSpec:
    config.defaults(**DEFAULTS, vocab_size=262144, num_hidden_layers=30)
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.error("use_bidirectional_attention is not supported for text")
    dense, norms = config.dense(activation="hidden_activation"), config.four_norms(centred=False)
    wide = replace(dense, width=2 * dense.width) if config.flag("use_double_wide_mlp") else dense
    inputs = None
    if width := config.count("hidden_size_per_layer_input", 0, minimum=0, maximum=MAX_WIDTH // config.layers):
        vocab = config.count("vocab_size_per_layer_input", 262144, maximum=MAX_VOCAB)
        inputs = PerLayerEmbedding(vocab, config.layers, width, config.eps)
        norms = replace(norms, after_extra=RMSNorm("post_per_layer_input_norm", config.eps))

    layers, unused = [], []
    for i, attention in enumerate(_attention_layers(config)):
        ffn = _ffn(config, dense if attention.cache_of is None else wide)
        extra = PerLayerInput(inputs, i, dense.activation) if inputs else None
        layers.append(LayerSpec(attention, ffn, norms, extra=extra, output_scale="layer_scalar"))
        if attention.cache_of is not None:  # checkpoints keep these, although the layer does not use them
            unused += [f"layers.{i}.self_attn.{module}" for module in ("k_proj", "v_proj", "k_norm")]
    names = replace(names, skipped=(*names.skipped, *unused), other_modules=MODULES)
    spec = config.model(
        layers, names=names, embedding={"table_scale": config.hidden**0.5}, head={"cap": config.logit_cap()}
    )
    return replace(spec, per_layer_embedding=inputs)


def _attention_layers(config: DecoderConfig) -> list[Attention]:
    """The last layer always has full attention. The last few may read the cache of the last other of their kind."""
    windows = [*config.windows(config.window(), lambda layer: layer % 6 != 5)[:-1], 0]
    owners = windows[: config.layers - config.count("num_kv_shared_layers", 0, minimum=0, maximum=config.layers)]
    last_owner = {window: i for i, window in enumerate(owners)}
    if last_owner.keys() != set(windows):
        raise config.error("num_kv_shared_layers leaves no layer of some type with keys and values of its own")
    layers = []
    for i, (window, sizes) in enumerate(zip(windows, _head_sizes(config, windows), strict=True)):
        own, kind = config.changed(sizes), "sliding_attention" if window else "full_attention"
        defaults = {} if config.get("rope_parameters") else _ROPES[kind]
        attention = own.attention(
            own.rope(defaults | config.rope_fields(kind)),
            window=window,
            scale=1.0,
            qk_norm=QkNorm(config.eps, values=True),
            qkv=("q_proj", "k_proj") if config.flag("attention_k_eq_v") and not window else Attention.qkv,
            cache_of=None if i < len(owners) else last_owner[window],
            **config.biases("attention_bias", "attention_bias"),
        )
        layers.append(attention)
    for layer in layers[len(owners) :]:
        owner = layers[last_owner[layer.window]]
        if (layer.kv_heads, layer.head_dim) != (owner.kv_heads, owner.head_dim):
            raise config.error("per_layer_config gives layers that share keys and values different heads")
    return layers


def _head_sizes(config: DecoderConfig, windows: list[int]) -> list[dict[str, Any]]:
    """Each layer's changes to the config: `per_layer_config`, or older configs' fields for full attention."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.get("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and (heads := config.get("num_global_key_value_heads")):
            full["num_key_value_heads"] = heads
        return [{} if window else full for window in windows]
    table = Fields(config.section("per_layer_config"), f"{config.origin}, per_layer_config")
    changes = {str(key).zfill(4): table.section(key) for key in table.values}
    sizes = [changes.get(f"{i:04}", {}) for i in range(config.layers)]
    if others := {key for layer in sizes for key in layer} - {"head_dim", "num_key_value_heads"}:
        raise table.error(f"{show(min(others))} cannot differ between layers")
    return sizes


def _ffn(config: DecoderConfig, dense: Dense) -> FFN:
    if not config.flag("enable_moe_block"):
        config.get("num_experts")  # it means nothing without the flag
        return dense
    experts = Experts(
        config.routing("num_experts", top_k="top_k_experts", renormalize=True, logit_scale=config.hidden**-0.5),
        config.dense("moe_intermediate_size", activation="hidden_activation", module="experts"),
        module="",
        router="router.proj",
        router_norm=RMSNorm("router", config.eps, tensor="scale"),
        expert_scales="router.per_expert_scale",
    )
    modules = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
    return DenseAndExperts(dense, experts, *(RMSNorm(module, config.eps) for module in modules))
