"""LoRA: a low-rank addend to a projection, from a different adapter for each sequence of a step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Addend

if TYPE_CHECKING:
    from tmcy.backend.interface import Arena, Handle

RANK_UNIT = 16
"""A module's rank is padded with zeros to a multiple of this."""

WINDOW_ROWS = 64
"""The rows of B that share an entry of `LoraMatrices.starts`."""


@dataclass(frozen=True)
class LoraMatrices:
    """What one adapter adds to one projection, which may fuse several modules: B (scales ⊙ A x).

    The modules' A matrices are stacked. That makes B block-diagonal, so each window of its rows keeps only
    the run of columns outside which it is zero.

    Attributes:
        a: [ranks, inputs].
        scales: float32, one for each `RANK_UNIT` rows of `a`.
        b: [windows × `WINDOW_ROWS`, width]. `ranks` and `width` are multiples of `RANK_UNIT`.
        starts: int32, for each window the rank that its first column belongs to: a multiple of `RANK_UNIT`.
    """

    a: Array
    scales: Array
    b: Array
    starts: Array


@dataclass(frozen=True)
class LoraShapes:
    """A model's adaptable projections, which are numbered from 0 by `Linear.site`, and its largest step."""

    dtype: np.dtype
    sites: int
    max_outputs: int
    max_ranks: int
    max_tokens: int
    slots: int


class LoraOps(Protocol):
    """Which adapters a step uses is data on the device, so one graph serves any of them."""

    @property
    def slot_adapters(self) -> Array:
        """int64 [slots]: the `ptr` of each slot's adapter, or 0, as it is at first."""

    def describe(self, matrices: Mapping[int, LoraMatrices], arena: Arena) -> Handle:
        """Make an adapter of the matrices for some sites. Its directory of them comes from `arena`."""

    def group_tokens(self, rows: Array) -> None:
        """From a step's `Row` records, find each token's adapter. `ModelOps.embed` must come next."""

    def addend(self, site: int) -> Addend:
        """For `ModelOps.project` or `LatentOps.attend`, on the tokens that were grouped last."""
