"""What a batch-invariant `Device` refuses, on either backend.

Its `ModelOps` and `AttentionOps` give a token the same bits whatever else is in its step, and in prefill as in
decoding. It hands out no ops that would not.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, NoReturn

from tmcy.backend.attention import AttentionShape
from tmcy.backend.latent_attention import LatentShape


class Uncovered(Enum):
    ADAPTERS = "LoRA adapters; merge the adapter into the weights"
    TENSOR_PARALLELISM = "tensor parallelism; use tp=1"
    QUANTISED_CACHE = "a quantised KV cache; use quant_policy=0"
    LATENT_ATTENTION = "models with latent attention"
    RECURRENT_LAYERS = "models with recurrent layers (Gated DeltaNet)"

    def refuse(self) -> NoReturn:
        raise ValueError(f"deterministic=True does not cover {self.value}")


def covered(shape: AttentionShape | LatentShape) -> AttentionShape:
    if isinstance(shape, LatentShape):
        Uncovered.LATENT_ATTENTION.refuse()
    if shape.kv_bits != 16:
        Uncovered.QUANTISED_CACHE.refuse()
    return shape


class InvariantDevice:
    """Comes before the ordinary device among a batch-invariant one's bases."""

    def deltanet_ops(self, *arguments: Any, **options: Any) -> NoReturn:
        Uncovered.RECURRENT_LAYERS.refuse()

    def lora_ops(self, *arguments: Any, **options: Any) -> NoReturn:
        Uncovered.ADAPTERS.refuse()

    def collectives(self, *arguments: Any, **options: Any) -> NoReturn:
        Uncovered.TENSOR_PARALLELISM.refuse()
