"""Latent attention: all heads' keys and values come from one cached latent for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tmcy.backend.attention import PagedOps
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Addend
from tmcy.backend.quantized import Quantized


@dataclass(frozen=True)
class LatentShape:
    """A token caches a latent and one rotated key, in 16 bits.

    A head's key is `key_dim` dimensions made from the latent, and then the rotated key. Its query has
    as many, and its value has `value_dim`.

    Attributes:
        adjacent_pairs: RoPE pairs dimensions 2i and 2i + 1, and not i and i + rotary_dim / 2.
    """

    dtype: np.dtype
    heads: int
    latent_dim: int
    rotary_dim: int
    key_dim: int
    value_dim: int
    adjacent_pairs: bool = True

    @property
    def cell_dim(self) -> int:
        """What a token caches."""
        return self.latent_dim + self.rotary_dim


@dataclass(frozen=True)
class LatentParams:
    """One layer's settings and weights.

    Attributes:
        scale: multiplies q·k before the softmax. Positive.
        norm_weight, eps: the RMS norm of the latent.
        up: [heads × (key_dim + value_dim), latent_dim]: what makes each head's key, and then its value.
            Not `reordered`.
    """

    scale: float
    norm_weight: Array
    eps: float
    up: Array | Quantized


class LatentOps(PagedOps, Protocol):
    """The ops of one `LatentShape`."""

    def attend(
        self,
        queries: Array,
        latents: Array,
        params: LatentParams,
        rotary: Array,
        cache: Array,
        plan: StepPlan,
        *,
        scratch: Array,
        out: Array,
        addend: Addend = None,
    ) -> None:
        """The latent's norm, RoPE, cache write and causal attention. The cache is as for `AttentionOps.attend`.

        Args:
            queries: [tokens, heads × (key_dim + rotary_dim)].
            latents: [tokens, cell_dim], each a latent and then the key to rotate.
            scratch: [tokens, heads × cell_dim].
            out: [tokens, heads × value_dim].
            addend: LoRA's change to `params.up`.
        """
