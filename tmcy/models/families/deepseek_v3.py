"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, with the experts of GLM-4.5."""

from __future__ import annotations

import math

from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show
from tmcy.models.families.decoder_config import MAX_HEAD_DIM, MAX_HEADS, DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.families.glm4_moe import sparse_model
from tmcy.models.layers.latent_attention import LatentAttention
from tmcy.models.rope import read_rope
from tmcy.models.spec import ModelSpec

_LATENT_EPS = 1e-6  # whatever rms_norm_eps says
_SHARED_DEFAULTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}


@family("DeepseekV3ForCausalLM", "deepseek_v3")
def deepseek_v3(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_SHARED_DEFAULTS, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128)
    config.defaults(n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, n_group=8, topk_group=4)
    config.defaults(routed_scaling_factor=2.5, max_position_embeddings=4096)
    config.defaults(num_nextn_predict_layers=config.get("num_mtp_layers"))
    first_sparse = config.count("first_k_dense_replace", 3, minimum=0)
    return sparse_model(config, _attention(config), [i >= first_sparse for i in range(config.layers)])


@family("Glm4MoeLiteForCausalLM", "glm4_moe_lite")
def glm4_moe_lite(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_SHARED_DEFAULTS, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    config.defaults(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    config.defaults(routed_scaling_factor=1.8, max_position_embeddings=202752, rms_norm_eps=1e-5)
    first_sparse = config.count("first_k_dense_replace", 1, minimum=0)
    kinds = config.per_layer("mlp_layer_types") or [
        "dense" if i < first_sparse else "sparse" for i in range(config.layers)
    ]
    if unknown := [kind for kind in kinds if kind not in ("dense", "sparse")]:
        raise config.error(f"mlp_layer_types holds {show(unknown[0])}, which is not supported")
    return sparse_model(config, _attention(config), [kind == "sparse" for kind in kinds])


def _attention(config: DecoderConfig) -> LatentAttention:
    for key, implemented in ("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1):
        if (value := config.get(key, implemented)) != implemented:
            raise config.error(f"{key} {show(value)} is not supported; only {implemented!r} is")
    heads = config.count("num_attention_heads", maximum=MAX_HEADS)
    if config.count("num_key_value_heads", heads) != heads:
        raise config.error("num_key_value_heads must equal num_attention_heads with latent attention")
    key_dim, rotary_dim, value_dim = (
        config.count(key, maximum=MAX_HEAD_DIM) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    if rotary_dim % 2:
        raise config.error(f"qk_rope_head_dim must be even, not {rotary_dim}")

    rope = Fields(config.rope_fields(), f"{config.origin}, RoPE")
    gain = 1.0
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        gain += 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))
    return LatentAttention(
        heads=heads,
        latent_dim=config.width("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=value_dim,
        query_rank=None if config.get("q_lora_rank") is None else config.width("q_lora_rank"),
        rope=read_rope(rope, rotary_dim, config.max_positions),
        adjacent_pairs=config.flag("rope_interleave"),
        scale=gain**2 / math.sqrt(key_dim + rotary_dim),
        eps=_LATENT_EPS,
        bias=config.flag("attention_bias"),
    )
