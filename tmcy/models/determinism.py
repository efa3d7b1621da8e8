"""Which models can be deterministic. This is known from the config, before any weights are read."""

from __future__ import annotations

from tmcy.backend.invariance import Uncovered
from tmcy.models.config import ModelConfig
from tmcy.models.layers.deltanet import DeltaNet
from tmcy.models.layers.latent_attention import LatentAttention


def check_determinism(model: ModelConfig, session_len: int | None) -> None:
    """Raises ValueError, naming what `deterministic=True` does not cover."""
    for layer in model.spec.layers:
        if isinstance(layer.mixer, DeltaNet):
            Uncovered.RECURRENT_LAYERS.refuse()
        if isinstance(layer.mixer, LatentAttention):
            Uncovered.LATENT_ATTENTION.refuse()
    for rope in model.spec.ropes:
        if (rope.dynamic_factor or rope.long_frequencies) and (
            session_len or model.context_length
        ) > rope.original_length:
            raise ValueError(
                f"deterministic=True does not cover {'dynamic NTK' if rope.dynamic_factor else 'LongRoPE'} scaling, "
                f"which turns a position differently in a longer prompt; use session_len={rope.original_length} or less"
            )
