"""GLM-4.5 to 4.7 and Air: experts with a sigmoid router and a shared expert, and RoPE on half of each head."""

from __future__ import annotations

from dataclasses import replace

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.layers.attention import QkNorm
from tmcy.models.layers.experts import Experts
from tmcy.models.names import ModuleNames
from tmcy.models.spec import LayerSpec, Mixer, ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "n_routed_experts": 128,
}


@family("Glm4MoeForCausalLM", "glm4_moe")
def glm4_moe(config: DecoderConfig) -> ModelSpec:
    config.defaults(**_DEFAULTS)
    qk_norm = QkNorm(config.eps) if config.flag("use_qk_norm") else None
    attention = config.attention(config.rope(partial=True), qk_norm=qk_norm, qkv_bias=config.flag("attention_bias"))
    first_sparse = config.count("first_k_dense_replace", 1, minimum=0)
    return sparse_model(config, attention, [i >= first_sparse for i in range(config.layers)])


def sparse_model(config: DecoderConfig, mixer: Mixer, sparse: list[bool]) -> ModelSpec:
    """A model with these experts in the `sparse` layers and a dense FFN in the others. Draft layers are skipped."""
    routing = config.routing(
        "num_local_experts",
        "n_routed_experts",
        sigmoid=True,
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.positive("routed_scaling_factor", 1.0),
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
    )
    size, rest = divmod(routing.experts, routing.groups)
    if rest or size < 2 or not routing.top_k <= routing.top_groups * size <= routing.experts:
        raise config.error(
            "n_group and topk_group must leave num_experts_per_tok experts, in equal groups of 2 or more"
        )
    expert = config.dense("moe_intermediate_size", module="experts")
    width = expert.width * config.count("n_shared_experts", 1, minimum=0, maximum=routing.experts)
    shared = replace(expert, width=width, module="shared_experts") if width else None
    experts = Experts(routing, expert, selection_bias="gate.e_score_correction_bias", shared=shared)

    count = config.layers
    layers = [
        LayerSpec(mixer, experts if has_experts else config.dense(), config.pre_norms()) for has_experts in sparse
    ]
    draft_layers = range(count, count + config.count("num_nextn_predict_layers", 1, minimum=0, maximum=count))
    return config.model(layers, names=ModuleNames(skipped=tuple(f"layers.{i}" for i in draft_layers)))
