"""What sets each model family apart. A new family is one more entry in `ARCHITECTURES`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tmcy.checkpoint.fields import Fields


@dataclass(frozen=True)
class ModuleNames:
    """Hugging Face's names, without ".weight" or ".bias". Those after `layer` or `ffn` are inside it."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    output: str = "self_attn.o_proj"
    ffn_norm: str = "post_attention_layernorm"
    ffn: str = "mlp"
    gate_up: tuple[str, str] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    router: str = "gate"
    experts: str = "experts"
    shared_expert: str = "shared_expert"
    shared_gate: str = "shared_expert_gate"


@dataclass(frozen=True)
class Architecture:
    """One model family.

    Attributes:
        name, model_type: as in config.json's `architectures` and `model_type`.
        qkv_bias, output_bias, ffn_bias: whether there is a bias, or the config's flag that says so.
        windows: which layers have the config's `sliding_window`: "none", "all", the "upper" ones from
            `max_window_layers` on, or "alternate" ones below that.
        window_switch: whether they have it only if the config sets `use_sliding_window`.
        expert_width: for a mixture of experts, the config's field that gives an expert's width.
        defaults: what the family's own config class assumes for fields that config.json omits.
    """

    name: str
    model_type: str
    modules: ModuleNames = ModuleNames()
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    ffn_bias: bool | str = False
    qk_norm: bool = False
    windows: Literal["none", "all", "upper", "alternate"] = "none"
    window_switch: bool = False
    expert_width: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def interleaved(self) -> bool:
        """Whether queries, keys and values come as one matrix, grouped by KV head."""
        return len(self.modules.qkv) == 1


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

ARCHITECTURES = (
    Architecture(
        "LlamaForCausalLM",
        "llama",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        ffn_bias="mlp_bias",
        defaults={"max_position_embeddings": 2048},
    ),
    Architecture(
        "MistralForCausalLM",
        "mistral",
        windows="all",
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    Architecture(
        "Qwen2ForCausalLM", "qwen2", qkv_bias=True, windows="upper", window_switch=True, defaults=_QWEN_DEFAULTS
    ),
    Architecture(
        "Qwen3ForCausalLM",
        "qwen3",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        windows="upper",
        window_switch=True,
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
    ),
    Architecture(
        "InternLM2ForCausalLM",
        "internlm2",
        ModuleNames(
            embedding="model.tok_embeddings",
            head="output",
            attention_norm="attention_norm",
            qkv=("attention.wqkv",),
            output="attention.wo",
            ffn_norm="ffn_norm",
            ffn="feed_forward",
            gate_up=("w1", "w3"),
            down="w2",
        ),
        qkv_bias="bias",
        output_bias="bias",
        defaults={"max_position_embeddings": 2048, "bias": True},
    ),
    Architecture(
        "InternLM3ForCausalLM",
        "internlm3",
        qkv_bias="qkv_bias",
        output_bias="bias",
        ffn_bias="bias",
        defaults={"max_position_embeddings": 32768, "num_key_value_heads": 32},
    ),
    Architecture(
        "MixtralForCausalLM",
        "mixtral",
        ModuleNames(ffn="block_sparse_moe", gate_up=("w1", "w3"), down="w2"),
        windows="all",
        expert_width="intermediate_size",
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "norm_topk_prob": True,
        },
    ),
    Architecture(
        "Qwen2MoeForCausalLM",
        "qwen2_moe",
        qkv_bias="qkv_bias",
        windows="alternate",
        window_switch=True,
        expert_width="moe_intermediate_size",
        defaults=_QWEN_DEFAULTS
        | {"num_key_value_heads": 16, "qkv_bias": True, "shared_expert_intermediate_size": 5632},
    ),
    Architecture(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        windows="all",
        window_switch=True,
        expert_width="moe_intermediate_size",
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4},
    ),
)


def find_architecture(fields: Fields) -> Architecture:
    """The family that `architectures` names, or failing that `model_type`."""
    names, model_type = fields.get("architectures"), fields.get("model_type")
    name = names[0] if names and isinstance(names, list) else names
    if not name and not model_type:
        raise fields.error("architectures and model_type are both missing")
    for architecture in ARCHITECTURES:
        if str(name).lower() == architecture.name.lower() if name else model_type == architecture.model_type:
            return architecture
    supported = ", ".join(architecture.name for architecture in ARCHITECTURES)
    raise fields.error(f"the architecture {name or model_type} is not supported; these are: {supported}")
