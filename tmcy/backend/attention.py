"""Paged attention and rotary embeddings: the ops of an attention layer between its two projections."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from tmcy.backend.layouts import Array, SplitPolicy, StepPlan


class QkvLayout(Enum):
    """The order of the heads in a row of `qkv`. A gate's sigmoid multiplies its query's output."""

    QKV = auto()  # all queries, all keys, all values
    INTERLEAVED = auto()  # for each KV head: its queries, its key and its value
    QKV_GATES = auto()  # QKV, then all gates
    GATED_QKV = auto()  # as QKV, but each query is followed by its gate
    QK = auto()  # all queries, all keys; the values are the keys before their norm and RoPE
    Q = auto()  # queries alone; another layer has already written this step's keys and values to the cache


class HeadPlaces(NamedTuple):
    """Where the heads lie in a row of `qkv`, counted in heads. None for a kind that the row lacks.

    Query i of KV head h is at h × `group_stride` + i × `query_stride`, and its gate is `gate` further on.
    The key is at `key` + h × `kv_stride`, and the value at `value` + h × `kv_stride`.
    """

    total: int
    group_stride: int
    query_stride: int = 1
    kv_stride: int = 1
    key: int | None = None
    value: int | None = None
    gate: int | None = None


@dataclass(frozen=True)
class AttentionShape:
    """What kernels are specialised for. Layers of one shape can share their `AttentionOps`.

    Attributes:
        rotary_dim: RoPE turns this many leading dimensions of each query and key; 0 for no RoPE.
        kv_bits: 16, or 8 or 4 for a cache of codes. Each token's key and value in each head then has
            zero = min and scale = (max - min) / (2^bits - 1), both rounded to float16, and
            code = round((x - zero) / scale), clipped, or 0 where the scale is 0. Attention always
            sees code × scale + zero, for the step's own tokens too.
        query_growth, query_growth_period: β and n. A query is multiplied by 1 + β ln(1 + ⌊position / n⌋).
        bidirectional: each token of a decoding sequence sees the later ones too. Prefilling stays causal.
    """

    dtype: np.dtype
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    kv_bits: int = 16
    layout: QkvLayout = QkvLayout.QKV
    query_growth: float = 0.0
    query_growth_period: int = 1
    bidirectional: bool = False

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def writes_cache(self) -> bool:
        return self.layout is not QkvLayout.Q

    @property
    def qkv_width(self) -> int:
        return self.places.total * self.head_dim

    @property
    def kv_places(self) -> HeadPlaces:
        """Those of a row that has all keys and then all values, and no queries."""
        return HeadPlaces(2 * self.kv_heads, 0, key=0, value=self.kv_heads)

    @property
    def places(self) -> HeadPlaces:
        q, kv, group = self.heads, self.kv_heads, self.group
        return {
            QkvLayout.QKV: HeadPlaces(q + 2 * kv, group, key=q, value=q + kv),
            QkvLayout.INTERLEAVED: HeadPlaces(q + 2 * kv, group + 2, kv_stride=group + 2, key=group, value=group + 1),
            QkvLayout.QKV_GATES: HeadPlaces(2 * (q + kv), group, key=q, value=q + kv, gate=q + 2 * kv),
            QkvLayout.GATED_QKV: HeadPlaces(2 * (q + kv), 2 * group, 2, key=2 * q, value=2 * q + kv, gate=1),
            QkvLayout.QK: HeadPlaces(q + kv, group, key=q, value=q),
            QkvLayout.Q: HeadPlaces(q, group),
        }[self.layout]


@dataclass(frozen=True)
class Rope:
    """Rotary embedding: dimensions i and i + rotary_dim/2 turn by position × frequencies[i].

    Two kinds change the frequencies of a token whose `rope_length` L exceeds `original_length` M.

    Attributes:
        frequencies: float32 [rotary_dim / 2], on the device.
        amplitude: multiplies the cosine and the sine (the attention factor of YaRN and LongRoPE).
        dynamic_factor: dynamic NTK's factor f, or 0. Frequency i of such a token is multiplied by
            (f L / M - f + 1)^(-2 i / (rotary_dim - 2)).
        long_frequencies: LongRoPE's frequencies for such a token, or None.
    """

    frequencies: Array
    amplitude: float = 1.0
    dynamic_factor: float = 0.0
    original_length: int = 0
    long_frequencies: Array | None = None


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms of each query and key head, before RoPE.

    Attributes:
        q_weight, k_weight: [head_dim], or None for a norm without a weight.
        centred: the norms multiply by 1 + weight.
        values: each value head is normed too, without a weight.
    """

    eps: float
    q_weight: Array | None = None
    k_weight: Array | None = None
    centred: bool = False
    values: bool = False


@dataclass(frozen=True)
class ProjectionNorms:
    """One RMS norm over all of a token's queries, and one over all its keys.

    Attributes:
        q_weight, k_weight: this rank's part, [heads × head_dim] and [kv_heads × head_dim].
        q_width, k_width: how many squares each sum holds, over all ranks.
    """

    eps: float
    q_weight: Array
    k_weight: Array
    q_width: int
    k_width: int


@dataclass(frozen=True)
class AttentionParams:
    """One layer's settings and weights.

    Attributes:
        scale: multiplies q·k before the softmax. Positive.
        window: a token sees this many positions, its own included; 0 for all of them.
        sinks: [heads]. Each head's softmax has this one more logit, unscaled and without a value.
    """

    scale: float
    window: int = 0
    norms: HeadNorms | None = None
    sinks: Array | None = None


class PagedOps(Protocol):
    """What every kind of attention has. Its ops follow the rules of `ModelOps`, and keep nothing between calls."""

    @property
    def split_policy(self) -> SplitPolicy:
        """Layers that share a `StepPlan` must use `SplitPolicy.common` of theirs."""

    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        """Write (cos, sin) for each token: float32 [tokens, rotary_dim / 2, 2]. Once per step and `Rope`."""


class AttentionOps(PagedOps, Protocol):
    """The ops of one `AttentionShape`."""

    def sum_squares(self, qkv: Array, *, out: Array) -> None:
        """Write the sums of squares of each token's queries and of its keys: float32 [tokens, 2]."""

    def normalize_projections(self, qkv: Array, squares: Array, norms: ProjectionNorms) -> None:
        """Norm the queries and keys in place. `squares` is from `sum_squares`, added up over the ranks."""

    def write_cache(
        self, kv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan
    ) -> None:
        """Only the part of `attend` that writes the cache, from rows of all keys and then all values.

        An op that starts only when all earlier work has ended must come between this and an `attend` of the cache.
        """

    def attend(
        self, qkv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        """Head norms, RoPE, cache write, attention and gates, into `out` [tokens, heads × head_dim].

        `rotary` is None without RoPE. `cache` is uint8 [blocks, `Device.kv_block_bytes`], with rows any
        multiple of 16 bytes apart; the order within a row is the backend's own. `QkvLayout.Q` takes
        the cache of a layer with the same KV heads, `head_dim`, `rotary_dim` and bits.

        Cells that no sequence has written may hold anything. So may the blocks that lie wholly before
        the window of a sequence's first token in this step: they are not read. Prefilling sequences
        write before any sequence reads, so one sequence may read blocks that a prefilling one fills in
        the same step. Decoding sequences give no such promise. Cells after a sequence's last token,
        in that token's block, may be overwritten.
        """
