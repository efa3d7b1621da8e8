"""Gated DeltaNet: the ops of a linear attention layer between its projections."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tmcy.backend.layouts import Array, StepPlan

L2_EPS = 1e-6
"""Added to the sum of squares of a query or a key."""


class DeltaNetPlaces(NamedTuple):
    """The columns at which heads start. Value head i of key head h has

    - in `projected`: its query at h × `key_stride` and its key `key` further on; its value and its z at `value` and
      `z`, plus h × `value_stride` + i × value_dim;
    - in `gates`: its b at h × `b_stride` + i, and its a `a` further on.
    """

    key: int
    value: int
    z: int
    key_stride: int
    value_stride: int
    a: int
    b_stride: int


@dataclass(frozen=True)
class DeltaNetShape:
    """Layers of one shape can share their `DeltaNetOps`.

    Attributes:
        group: the consecutive value heads that share a query and a key.
        taps: the width of the convolution.
        interleaved: a row of `projected` is each key head's query, key, values and zs, and a row of `gates` each key
            head's bs and as. Otherwise they are all queries, keys, values and zs, and a half each of bs and as.
    """

    dtype: np.dtype
    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    interleaved: bool = False

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, all keys and all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projected_width(self) -> int:
        return self.channels + self.value_heads * self.value_dim

    def places(self, gates_width: int) -> DeltaNetPlaces:
        """`gates`, or each of its halves, may end in padding."""
        key, values, group = self.key_dim, self.group * self.value_dim, self.group
        if self.interleaved:
            stride = 2 * (key + values)
            return DeltaNetPlaces(key, 2 * key, 2 * key + values, stride, stride, group, 2 * group)
        keys = self.key_heads * key
        return DeltaNetPlaces(keys, 2 * keys, self.channels, key, values, gates_width // 2, group)


@dataclass(frozen=True)
class DeltaNetParams:
    """One layer's weights.

    Attributes:
        conv: [channels, 1, taps], in the model's dtype. The last tap meets the token itself.
        a_log, dt_bias: float32 [value heads].
        norm_weight: float32 [value_dim].
    """

    conv: Array
    a_log: Array
    dt_bias: Array
    norm_weight: Array
    eps: float


class DeltaNetMemory(NamedTuple):
    """What one layer keeps.

    Attributes:
        states: uint8 [blocks, `state_bytes`], with rows any multiple of 16 bytes apart.
        journal: contiguous uint8 [samples, `journal_bytes`], or None if no step has drafts. It holds what `commit`
            needs of a token, in the row of that token's sample.
    """

    states: Array
    journal: Array = None


class DeltaNetOps(Protocol):
    """The ops of one `DeltaNetShape`. They follow the rules of `ModelOps`."""

    @property
    def state_bytes(self) -> int:
        """What one sequence's state takes in one layer: a multiple of 16."""

    @property
    def journal_bytes(self) -> int:
        """What one token takes in a layer's journal: a multiple of 16."""

    def mix(
        self,
        projected: Array,
        gates: Array,
        params: DeltaNetParams,
        memory: DeltaNetMemory,
        plan: StepPlan,
        *,
        out: Array,
    ) -> None:
        """Run the tokens of `plan.recurrent_work`, into `out` [tokens, value heads × value_dim].

        Queries, keys and values pass through a causal convolution and SiLU. Queries and keys are then scaled to
        length 1, and queries divided by √key_dim. For each token in turn, a value head's float32 S [key_dim, value_dim]
        takes

            S ← exp(-exp(a_log) softplus(a + dt_bias)) S
            S ← S + sigmoid(b) k (v - Sᵀk)ᵀ

        and the output is RMSNorm(Sᵀq) ⊙ SiLU(z).

        A state is S and the convolution's latest inputs, in the backend's own order. A sequence starts from the
        state in its table's entry for the position before its first, or from zeros at position 0. It leaves the
        state after each chunk in that chunk's entry, unless that is -1; its last entry never is.

        A decoding sequence of several tokens leaves its states as they are, and writes the journal instead.

        Args:
            projected: contiguous. It may have more columns than `DeltaNetShape.projected_width`.
            gates: its rows may lie further apart than their length.
        """

    def commit(self, params: DeltaNetParams, memory: DeltaNetMemory, plan: StepPlan, lengths: Array) -> None:
        """After sampling, take each sequence that `mix` wrote to the journal through the tokens that it has kept.

        Those are its first, and any others before its slot's newest token. `lengths` is `SlotState.lengths`.
        """
