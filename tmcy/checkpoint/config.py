"""config.json as a `ModelConfig`. Whatever would change the model's output is honoured or refused."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tmcy.backend.interface import ModelShape
from tmcy.checkpoint.architectures import Architecture, find_architecture
from tmcy.checkpoint.eos import eos_token_ids
from tmcy.checkpoint.fields import Fields, read_json
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.mixture import Mixture, read_mixture
from tmcy.checkpoint.quantization import Quantization, read_quantization
from tmcy.checkpoint.rope import RopeConfig, read_rope, rope_parameters
from tmcy.core.checks import known_keys

_UNSUPPORTED = {
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "bidirectional attention",
    "use_logn_attn": "log-n attention",
}


@dataclass(frozen=True)
class ModelConfig:
    """A decoder, in terms that are the same for every family.

    Attributes:
        shape: the whole model's, with `intermediate` the width of a dense layer's FFN. Kernels go by
            `ModelWeights.shape`, which is one rank's and adds the experts and the weight formats.
        windows: each layer's `Attention.window`.
        tied: whether the head is the embedding.
    """

    architecture: Architecture
    shape: ModelShape
    windows: tuple[int, ...]
    rope: RopeConfig
    norm_eps: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    ffn_bias: bool
    eos_token_ids: tuple[int, ...]
    mixture: Mixture | None
    quantization: Quantization | None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for."""
        return self.rope.reach

    def cache_variant(self, prompt_length: int) -> int:
        """Two prompts may share cached blocks only if this is equal. It is 0 unless RoPE depends on the length."""
        return prompt_length if self.rope.dynamic_factor and prompt_length > self.rope.dynamic_length else 0

    @property
    def reordered(self) -> bool:
        """Whether quantised matrices group their inputs in an order of their own (desc_act)."""
        encoding = self.quantization and self.quantization.encoding
        return isinstance(encoding, Grouped) and encoding.reordered


def read_config(
    directory: str | Path,
    *,
    dtype: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
    rope_scaling_factor: float = 0.0,
    quantization: str | None = None,
    model_format: str | None = None,
    kv_bits: int = 16,
) -> ModelConfig:
    """Read a checkpoint's config.

    Args:
        dtype: "float16", "bfloat16", or "auto": bfloat16 if the checkpoint is, otherwise float16.
        hf_overrides: fields that replace those of config.json.
        rope_scaling_factor: if not 0, stretch the context that many times by dynamic NTK scaling.
        quantization: "fp8" or "int4", to quantise a 16-bit checkpoint as it is loaded.
        model_format: the quant_method, or "hf" for none, that the checkpoint is expected to have.
    """
    path = Path(directory) / "config.json"
    stored, overrides = Fields(read_json(path), str(path)), Fields(hf_overrides or {}, "hf_overrides")
    fields = Fields({**stored.values, **overrides.values}, f"{path} with hf_overrides" if hf_overrides else str(path))
    _refuse_unsupported(fields)
    architecture = find_architecture(fields)
    fields.values = {**architecture.defaults, **fields.values}

    shape = _shape(fields, dtype, kv_bits)
    max_positions = fields.count("max_position_embeddings")
    rope = (
        rope_parameters(Fields(architecture.defaults, architecture.name))
        | rope_parameters(stored)
        | rope_parameters(overrides)
    )
    if rope_scaling_factor:
        if rope.get("rope_type", "default") not in ("default", "dynamic"):
            raise fields.error(f"rope_scaling_factor cannot be applied on top of rope_type {rope['rope_type']!r}")
        rope |= {"rope_type": "dynamic", "factor": rope_scaling_factor}

    def has_bias(rule: bool | str) -> bool:
        return rule if isinstance(rule, bool) else fields.flag(rule)

    config = ModelConfig(
        architecture=architecture,
        shape=shape,
        windows=_windows(fields, architecture, max_positions),
        rope=read_rope(Fields(rope, f"{fields.origin}, RoPE"), shape.head_dim, max_positions),
        norm_eps=fields.positive("rms_norm_eps", 1e-6),
        tied=fields.flag("tie_word_embeddings"),
        qkv_bias=has_bias(architecture.qkv_bias),
        output_bias=has_bias(architecture.output_bias),
        ffn_bias=has_bias(architecture.ffn_bias),
        eos_token_ids=eos_token_ids(path.parent, fields, shape.vocab),
        mixture=read_mixture(fields, architecture),
        quantization=read_quantization(fields, quantization),
    )
    found_format = config.quantization.method if config.quantization else "hf"
    if model_format not in (None, found_format):
        raise fields.error(f"model_format is {model_format!r}, but the checkpoint's is {found_format!r}")
    if config.reordered and config.mixture:
        raise fields.error("desc_act, or actorder by group, is not supported for a mixture of experts")
    known = {*stored.values, *stored.consulted, *fields.consulted, *architecture.defaults}
    known_keys("field in hf_overrides", overrides.values, sorted(known))
    return config


def _refuse_unsupported(fields: Fields) -> None:
    for key, feature in _UNSUPPORTED.items():
        if fields.get(key):
            raise fields.error(f"{key} asks for {feature}, which tmcy does not support")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.error(f"hidden_act {activation!r} is not supported; only silu is")
    if not fields.flag("is_causal", True):
        raise fields.error("is_causal is false, but tmcy supports only causal attention")


def _shape(fields: Fields, dtype: str, kv_bits: int) -> ModelShape:
    if dtype not in ("auto", "float16", "bfloat16"):
        raise ValueError(f"dtype must be 'auto', 'float16' or 'bfloat16', not {dtype!r}")
    stored_dtype = str(fields.get("dtype", fields.get("torch_dtype"))).removeprefix("torch.")
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    shape = ModelShape(
        dtype=np.dtype(bfloat16 if (stored_dtype if dtype == "auto" else dtype) == "bfloat16" else np.float16),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=fields.count("head_dim", hidden // heads),
        vocab=fields.count("vocab_size"),
        kv_bits=kv_bits,
    )
    if shape.heads % shape.kv_heads:
        raise fields.error(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {shape.kv_heads}")
    if shape.head_dim % 2:
        raise fields.error(f"head_dim must be even, not {shape.head_dim}")
    return shape


def _windows(fields: Fields, architecture: Architecture, max_positions: int) -> tuple[int, ...]:
    layers = fields.count("num_hidden_layers")
    switched = architecture.window_switch or architecture.windows == "none"
    enabled = not switched or fields.flag("use_sliding_window", not architecture.window_switch)
    window = fields.count("sliding_window", 0, minimum=0) if enabled else 0
    if architecture.windows == "none":
        if 0 < window < max_positions:
            raise fields.error(
                f"sliding_window is {window}, but {architecture.name} has no window; "
                'to run without one, set hf_overrides={"sliding_window": None}'
            )
        return (0,) * layers

    kinds = fields.get("layer_types")
    if kinds is None:
        bound = fields.count("max_window_layers", 0, minimum=0)
        chosen = {"all": range(layers), "upper": range(bound, layers), "alternate": range(0, bound, 2)}
        return tuple(window if layer in chosen[architecture.windows] else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise fields.error(f"layer_types must list {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise fields.error(f"layer_types holds {kind!r}, which is not supported")
        if kind == "sliding_attention" and not window:
            raise fields.error("layer_types holds 'sliding_attention', but no sliding_window is in use")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
