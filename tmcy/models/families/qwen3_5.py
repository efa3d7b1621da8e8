"""The text of Qwen3.5, which Qwen3.6 and Qwen3.8-27B share, and Qwen3-Next.

Three layers in four are Gated DeltaNet, and the others are gated attention. Norms are centred.
"""

from __future__ import annotations

from dataclasses import replace

from tmcy.core.checks import show
from tmcy.models.families.decoder_config import MAX_HEAD_DIM, MAX_HEADS, DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.families.qwen2 import sparse_ffns
from tmcy.models.layers.attention import QkNorm
from tmcy.models.layers.deltanet import DeltaNet
from tmcy.models.layers.experts import Experts
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.names import ModuleNames
from tmcy.models.spec import FFN, LayerSpec, ModelSpec, Norms

_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_MOE_DEFAULTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_MAX_TAPS = 64
_TEXT_ONLY = ModuleNames(skipped=("mtp", "visual"))
_MULTIMODAL = replace(_TEXT_ONLY, decoder="model.language_model")


@family("Qwen3_5ForCausalLM", "qwen3_5_text")
def qwen3_5_text(config: DecoderConfig) -> ModelSpec:
    config.defaults(num_key_value_heads=4)
    return _hybrid(config, [config.dense()] * config.layers)


@family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text")
def qwen3_5_moe_text(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_MOE_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    experts = Experts(
        config.routing("num_experts", renormalize=True),
        config.dense("moe_intermediate_size", module="experts"),
        shared=config.dense("shared_expert_intermediate_size", module="shared_expert"),
        shared_gate="shared_expert_gate",
    )
    return _hybrid(config, [experts] * config.layers)


@family("Qwen3_5ForConditionalGeneration", "qwen3_5")
def qwen3_5(config: DecoderConfig) -> ModelSpec:
    return replace(qwen3_5_text.read(config), names=_MULTIMODAL)


@family("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")
def qwen3_5_moe(config: DecoderConfig) -> ModelSpec:
    return replace(qwen3_5_moe_text.read(config), names=_MULTIMODAL)


@family("Qwen3NextForCausalLM", "qwen3_next")
def qwen3_next(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_MOE_DEFAULTS, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    shared = config.dense("shared_expert_intermediate_size", module="shared_expert")
    return _hybrid(config, sparse_ffns(config, shared=shared, shared_gate="shared_expert_gate"), interleaved=True)


def _hybrid(config: DecoderConfig, ffns: list[FFN], *, interleaved: bool = False) -> ModelSpec:
    """A text token has the same position on all three axes of multimodal RoPE, which is then plain RoPE."""
    config.defaults(**_DEFAULTS)
    if not config.flag("attn_output_gate", True):
        raise config.error("attn_output_gate is false, but this architecture's attention always has a gate")
    attention = config.attention(
        config.rope(config.rope_fields() | {"mrope_section": None}, partial=True),
        qk_norm=QkNorm(config.eps, centred=True),
        gated_queries=True,
        **config.biases("attention_bias", "attention_bias"),
    )
    deltanet, interval = _deltanet(config, interleaved), config.count("full_attention_interval", 4)
    kinds = config.per_layer("layer_types") or [
        "linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(config.layers)
    ]
    if unknown := [kind for kind in kinds if kind not in ("linear_attention", "full_attention")]:
        raise config.error(f"layer_types holds {show(unknown[0])}, which is not supported")

    def norm(module: str) -> RMSNorm:
        return RMSNorm(module, config.eps, centred=True)

    norms = Norms(before_mixer=norm("input_layernorm"), before_ffn=norm("post_attention_layernorm"))
    layers = [
        LayerSpec(attention if kind == "full_attention" else deltanet, ffn, norms)
        for kind, ffn in zip(kinds, ffns, strict=True)
    ]
    return config.model(layers, names=_TEXT_ONLY, head={"norm": norm("norm")})


def _deltanet(config: DecoderConfig, interleaved: bool) -> DeltaNet:
    for key in "hidden_act", "output_gate_type":  # of the convolution, and of z
        if (name := config.get(key, "silu")) not in ("silu", "swish"):
            raise config.error(f"{key} {show(name)} is not supported with Gated DeltaNet; only 'silu' is")
    key_heads = config.count("linear_num_key_heads", 16, maximum=MAX_HEADS)
    value_heads = config.count("linear_num_value_heads", 32, maximum=MAX_HEADS)
    if value_heads % key_heads:
        raise config.error(
            f"linear_num_value_heads {value_heads} is not a multiple of linear_num_key_heads {key_heads}"
        )
    return DeltaNet(
        key_heads=key_heads,
        group=value_heads // key_heads,
        key_dim=config.count("linear_key_head_dim", 128, maximum=MAX_HEAD_DIM),
        value_dim=config.count("linear_value_head_dim", 128, maximum=MAX_HEAD_DIM),
        taps=config.count("linear_conv_kernel_dim", 4, maximum=_MAX_TAPS),
        eps=config.eps,
        interleaved=interleaved,
    )
