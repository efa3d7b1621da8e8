"""The tensors that a config calls for, and which of them share an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tmcy.checkpoint.config import ModelConfig


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a checkpoint, and the normal distribution that a random checkpoint draws it from."""

    name: str
    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.02


def fused_tensors(config: ModelConfig) -> dict[str, list[TensorSpec]]:
    """The model's arrays by role, such as "3.qkv.weight"; each stacks the rows of its tensors."""
    shape, modules = config.shape, config.architecture.modules
    arrays: dict[str, list[TensorSpec]] = {}

    def norm(role: str, module: str, width: int) -> None:
        arrays[f"{role}.weight"] = [TensorSpec(f"{module}.weight", (width,), mean=1.0, std=0.0)]

    def linear(role: str, prefix: str, parts: Sequence[str], rows: Sequence[int], inputs: int, bias: bool) -> None:
        sizes = {prefix + part: outputs for part, outputs in zip(parts, rows, strict=True)}
        arrays[f"{role}.weight"] = [TensorSpec(f"{name}.weight", (outputs, inputs)) for name, outputs in sizes.items()]
        if bias:
            arrays[f"{role}.bias"] = [TensorSpec(f"{name}.bias", (outputs,)) for name, outputs in sizes.items()]

    table = (shape.vocab, shape.hidden)
    arrays["embedding.weight"] = [TensorSpec(f"{modules.embedding}.weight", table, std=0.02 if config.tied else 1.0)]
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv_rows = [queries + 2 * keys] if config.architecture.interleaved else [queries, keys, keys]
    for i in range(config.layers):
        layer = f"{modules.layer}.{i}."
        norm(f"{i}.attention_norm", layer + modules.attention_norm, shape.hidden)
        linear(f"{i}.qkv", layer, modules.qkv, qkv_rows, shape.hidden, config.qkv_bias)
        if config.architecture.qk_norm:
            norm(f"{i}.q_norm", layer + modules.q_norm, shape.head_dim)
            norm(f"{i}.k_norm", layer + modules.k_norm, shape.head_dim)
        linear(f"{i}.output", layer, [modules.output], [shape.hidden], queries, config.output_bias)
        norm(f"{i}.ffn_norm", layer + modules.ffn_norm, shape.hidden)
        linear(f"{i}.gate_up", layer, modules.gate_up, [shape.intermediate] * 2, shape.hidden, config.ffn_bias)
        linear(f"{i}.down", layer, [modules.down], [shape.hidden], shape.intermediate, config.ffn_bias)
    norm("final_norm", modules.final_norm, shape.hidden)
    if not config.tied:
        arrays["head.weight"] = [TensorSpec(f"{modules.head}.weight", table)]
    return arrays


def tensor_specs(config: ModelConfig) -> list[TensorSpec]:
    """Every tensor that a checkpoint must hold."""
    return [spec for parts in fused_tensors(config).values() for spec in parts]
