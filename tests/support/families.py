"""Tiny checkpoints that transformers itself builds and saves, from configs spelt as the published ones are."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.against_transformers import model_class
from tests.support.checkpoints import TINY, save_tensors
from tests.support.quantized import encode

_TEXT = {key: value for key, value in TINY.items() if key not in ("head_dim", "tie_word_embeddings", "torch_dtype")}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def _text(architecture: str, model_type: str, **fields: Any) -> dict[str, Any]:
    return {"architectures": [architecture], "model_type": model_type, **_TEXT, **fields}


def _wrapped(architecture: str, model_type: str, text: dict[str, Any], vision: dict | None, **outer: Any) -> dict:
    inner = {"text_config": _TEXT | text, "vision_config": vision}
    return {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": model_type, **inner, **outer}


def _longrope(pairs: int, original: int, kind: str = "longrope") -> dict[str, Any]:
    short, long = (np.linspace(1, most, pairs).tolist() for most in (1.5, 20))
    scaling = {"type": kind, "original_max_position_embeddings": original, "short_factor": short, "long_factor": long}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


_PIXTRAL = _VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
_GLM = {"head_dim": 64, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
_LATENT = {key: value for key, value in _GLM.items() if key != "head_dim"} | {"num_key_value_heads": 4}
_QWEN_VL = {
    "head_dim": 64,
    "rope_theta": 5e6,
    "rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_QWEN_VISION |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 70,
    "head_dim": 256,
    "global_head_dim": 512,
    "pad_token_id": 0,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
}
_DELTANET = {"head_dim": 256, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 = _DELTANET | {"num_hidden_layers": 3, "full_attention_interval": 2, "attn_output_gate": True}
_QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25} | {
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
_QWEN3_5_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
_QWEN_EXPERTS["shared_expert_intermediate_size"] = 128

CONFIGS = {
    "phi-3": _text("Phi3ForCausalLM", "phi3", hidden_size=384, num_key_value_heads=4, sliding_window=70),
    "phi-3.5": _text("Phi3ForCausalLM", "phi3", hidden_size=384, **_longrope(48, 128, "su")),
    "phi-4-mini": _text(
        "Phi3ForCausalLM", "phi3", hidden_size=512, partial_rotary_factor=0.75, tie_word_embeddings=True
    )
    | _longrope(48, 203),
    "granite": _text(
        "GraniteForCausalLM",
        "granite",
        hidden_size=256,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        embedding_multiplier=12.0,
        attention_multiplier=0.09,
        residual_multiplier=0.6,
        logits_scaling=4.0,
    ),
    "olmo3": _text(
        "Olmo3ForCausalLM",
        "olmo3",
        hidden_size=256,
        num_hidden_layers=4,
        sliding_window=70,
        rope_theta=5e5,
        rope_scaling={"rope_type": "yarn", "attention_factor": 1.2, **_YARN},
    ),
    "olmo3, rope by layer type": _text(
        "Olmo3ForCausalLM",
        "olmo3",
        hidden_size=256,
        attention_bias=True,
        sliding_window=70,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "yarn", "rope_theta": 1e5, **_YARN},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    ),
    "smollm3": _text("SmolLM3ForCausalLM", "smollm3", hidden_size=256, num_hidden_layers=4),
    "smollm3, listed layers": _text(
        "SmolLM3ForCausalLM", "smollm3", hidden_size=256, no_rope_layers=[0, 1], use_sliding_window=True
    )
    | {"sliding_window": 70, "attention_bias": True, "mlp_bias": True},
    "mistral3": _wrapped(
        "Mistral3",
        "mistral3",
        {"model_type": "mistral", "head_dim": 64, "rope_theta": 1e9, "sliding_window": None},
        _PIXTRAL,
        tie_word_embeddings=False,
    ),
    "ministral3": _wrapped(
        "Mistral3",
        "mistral3",
        {
            "model_type": "ministral3",
            "head_dim": 128,
            "tie_word_embeddings": True,
            "max_position_embeddings": 256,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "llama_4_scaling_beta": 0.3, **_YARN}
            | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        _PIXTRAL,
    ),
    "qwen3-vl": _wrapped("Qwen3VL", "qwen3_vl", _QWEN_VL, _QWEN_VISION, tie_word_embeddings=True),
    "qwen3-vl, experts": _wrapped(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        _QWEN_VL
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 192, "tie_word_embeddings": False},
        _QWEN_VISION,
    ),
    "qwen3.5": _wrapped("Qwen3_5", "qwen3_5", _QWEN3_5, _QWEN3_5_VISION, tie_word_embeddings=True),
    "qwen3.5-moe": _wrapped("Qwen3_5Moe", "qwen3_5_moe", _QWEN3_5 | _QWEN_EXPERTS, _QWEN3_5_VISION),
    "qwen3.5, text": _text("Qwen3_5ForCausalLM", "qwen3_5_text", **_QWEN3_5, attention_bias=True)
    | {"linear_num_value_heads": 6, "layer_types": ["full_attention", "linear_attention", "linear_attention"]},
    "qwen3.5-moe, text": _text("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", **_QWEN3_5, **_QWEN_EXPERTS)
    | {"linear_num_value_heads": 2},
    "qwen3-next": _text("Qwen3NextForCausalLM", "qwen3_next", **_DELTANET, **_QWEN_EXPERTS, full_attention_interval=2)
    | {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mlp_only_layers": [1], "num_hidden_layers": 3},
    "muse-glimmer": _wrapped(
        "MuseGlimmer",
        "muse_glimmer",
        {"head_dim": 128, "num_hidden_layers": 3, "sliding_window": 70, "attention_bias": True}
        | {"qk_scale_factor": 1.7, "output_multiplier": 1.5, "final_logit_softcapping": 6.0, "post_norm_eps": 1e-2},
        _VISION,
        out_hidden_size=32,
        projector_hidden_size=32,
    ),
    "glm-4.5": _text("Glm4MoeForCausalLM", "glm4_moe", **_GLM, attention_bias=True, use_qk_norm=True)
    | {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    "glm-4.7-flash": _text("Glm4MoeLiteForCausalLM", "glm4_moe_lite", **_LATENT, q_lora_rank=128)
    | {"num_attention_heads": 6, "num_key_value_heads": 6, "topk_method": "noaux_tc", "rope_theta": 1e6},
    "deepseek-v3": _text("DeepseekV3ForCausalLM", "deepseek_v3", **_LATENT, q_lora_rank=256, first_k_dense_replace=1)
    | {"n_group": 4, "topk_group": 2, "max_position_embeddings": 256, "scoring_func": "sigmoid"}
    | {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **_YARN}},
    "deepseek-v3, full queries": _text("DeepseekV3ForCausalLM", "deepseek_v3", **_LATENT, q_lora_rank=None)
    | {"first_k_dense_replace": 2, "n_group": 1, "topk_group": 1, "attention_bias": True, "rope_interleave": False},
    "glm-4.5, groups": _text("Glm4MoeForCausalLM", "glm4_moe", **_GLM, n_group=4, topk_group=2, norm_topk_prob=False)
    | {"n_shared_experts": 2, "partial_rotary_factor": 0.25},
    "gemma3": _wrapped(
        "Gemma3",
        "gemma3",
        {"model_type": "gemma3_text", "num_hidden_layers": 3, "sliding_window_pattern": 3, "sliding_window": 70}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        _VISION | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    ),
    "gemma3, text": _text("Gemma3ForCausalLM", "gemma3_text", head_dim=128, query_pre_attn_scalar=168)
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 70, "final_logit_softcapping": 6.0}
    | {"rope_local_base_freq": 1e3, "rope_theta": 1e5},
    "gemma4": _wrapped(
        "Gemma4", "gemma4", _GEMMA4 | {"use_bidirectional_attention": "vision"}, _VISION | {"head_dim": 16}
    ),
    "gemma4, unified": _wrapped("Gemma4Unified", "gemma4_unified", _GEMMA4 | {"attention_k_eq_v": False}, None),
    "gemma4-moe": _text("Gemma4ForCausalLM", "gemma4_text", **_GEMMA4, enable_moe_block=True)
    | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 128},
    "gemma4-e2b": _text("Gemma4ForCausalLM", "gemma4_text", **_GEMMA4, num_kv_shared_layers=2, use_double_wide_mlp=True)
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "attention_k_eq_v": False}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 512},
    "gpt-oss": _text("GptOssForCausalLM", "gpt_oss", hidden_size=192, head_dim=64, sliding_window=40, rope_theta=1.5e5)
    | {"intermediate_size": 320, "num_local_experts": 6, "num_experts_per_tok": 3, "max_position_embeddings": 256}
    | {"rope_scaling": {"rope_type": "yarn", "truncate": False, **_YARN}},
}


class Saved(NamedTuple):
    path: Path
    config: dict[str, Any]


def write_family(directory: Path, name: str, *, seed: int = 0, dtype: str = "float16") -> Saved:
    """Every weight is drawn anew, so that no norm, bias or scale is at its default."""
    config, rng = CONFIGS[name] | {"torch_dtype": dtype}, np.random.default_rng(seed)
    (directory / "config.json").write_text(json.dumps(config))
    settings = AutoConfig.from_pretrained(directory)
    model = model_class(settings).from_config(settings, dtype=getattr(torch, dtype))
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            gain = 2 if "embed_tokens" in key or "lm_head" in key else 1.5 if "q_proj" in key else 1
            gain = 4 if key.endswith("experts.gate_up_proj") and "GptOss" in str(config) else gain  # past its clamp
            values = rng.normal(0, gain * tensor.shape[-1] ** -0.5, tensor.shape)
        else:
            gain = 0.25 if "Gemma4" in str(config) and "q_norm" in key else 1  # its scores are not divided by √head_dim
            values = gain * (tensor.float().numpy().round().clip(0, 1) + rng.uniform(-0.3, 0.3, tensor.shape))
        if key.endswith("A_log"):  # some heads forget at once, and others remember a whole test
            values = np.linspace(-6, 1, len(tensor))
        tensor.copy_(torch.tensor(values))
    model.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "generation_config.json").unlink(missing_ok=True)
    return Saved(directory, config)


def quantize(model: Saved, scheme: dict[str, Any], directory: Path, also: tuple[str, ...] = ()) -> tuple[Saved, Path]:
    """A copy with the decoder's projections, and `also` those modules, in that format; and its dequantised equal."""
    suffixes = tuple(f"{end}.weight" for end in ("_proj", "_with_mqa", "_proj_qkv", "_proj_z", "_proj_qkvz", *also))
    stored, plain = {}, load_file(model.path / "model.safetensors")
    for name, tensor in plain.items():
        if scheme["quant_method"] == "mxfp4":
            encoded = {name: tensor}
            if name.endswith("_proj"):
                blocks, scales, plain[name] = _as_mxfp4(tensor)
                encoded = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stored |= encoded
        elif (".layers." in name or name.startswith("mtp.")) and "vision" not in name and name.endswith(suffixes):
            encoded, plain[name] = encode(tensor, scheme)
            stored = {name.removesuffix("weight") + suffix: part for suffix, part in encoded.items()} | stored
        else:
            stored[name] = tensor
    config = model.config | {"quantization_config": scheme}
    for folder, tensors in ("quantized", stored), ("plain", plain):
        (directory / folder).mkdir()
        save_tensors(directory / folder, tensors)
    shutil.copy(model.path / "config.json", directory / "plain")
    (directory / "quantized" / "config.json").write_text(json.dumps(config))
    return Saved(directory / "quantized", config), directory / "plain"


def _as_mxfp4(experts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Random blocks and scales for a stack of about that size, and what transformers makes of them."""
    rng, (count, inputs, outputs) = np.random.default_rng(experts.size), experts.shape
    blocks = rng.integers(256, size=(count, outputs, inputs // 32, 16), dtype=np.uint8)
    scales = (127 + np.log2(experts.astype(np.float32).std() / 3) + rng.integers(-1, 2, blocks.shape[:-1])).astype(
        np.uint8
    )
    values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    return blocks, scales, values.numpy().astype(experts.dtype)
