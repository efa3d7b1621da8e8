"""The ops of a decoder, apart from attention: norms, projections and experts.

Fusion is in the values. A projection takes an `Operand`, which may be a norm or a gating that has yet to be
applied, and an `Epilogue`, and it returns the next `Operand`. A backend applies such a step wherever that is
cheapest: in the kernel that makes the value, in the one that reads it, or in one of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.quantized import Quantized, WeightFormat


class Activation(IntEnum):
    """How gate and up combine, usually as f(gate) × up. cuda/common/activations.cuh has the same numbers."""

    SILU = 0
    GELU_TANH = 1
    CLAMPED_SWIGLU = 2  # g sigmoid(1.702 g) × (u + 1), where g = min(gate, 7) and u is up clipped to ±7


@dataclass(frozen=True)
class Linear:
    """y = x Wᵀ + b, with `weight` [outputs, inputs]: contiguous, as checkpoints store it, or `Quantized`.

    Where FP8 weights meet more than 96 tokens, a backend may round x to FP8 too.

    Attributes:
        site: its number among the projections that LoRA adapters can change, if it is one.
    """

    weight: Array | Quantized
    bias: Array | None = None
    site: int | None = None


@dataclass(frozen=True)
class Norm:
    """RMS norm: y = γ ⊙ x / √(mean(x²) + eps). γ is `weight`, or 1 + `weight` if `centred`, or 1 without one."""

    weight: Array | None
    eps: float
    centred: bool = False

    @property
    def offset(self) -> float:
        """γ less the weight."""
        return 1.0 if self.centred or self.weight is None else 0.0


@dataclass(frozen=True)
class Routing:
    """How a token's router logits choose and weigh its experts.

    Scores are the softmax of the logits, or each one's `sigmoid`. A token takes the `top_k` experts with the
    highest scores, the lowest expert among equals. Their weights are their scores, divided by the sum of
    those if `renormalize`, times `scale`.

    Attributes:
        groups, top_groups: with `sigmoid`, the experts form equal runs, and only the best `top_groups` of these can
            be chosen from. A group ranks by the sum of its two highest scores.
        logit_scale: multiplies the experts' logits first.
    """

    experts: int
    top_k: int
    renormalize: bool
    sigmoid: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    logit_scale: float = 1.0


@dataclass(frozen=True)
class ExpertWeights:
    """A mixture of gated FFNs. A bias has a number for each row of its matrix.

    Attributes:
        gate_up: [experts × 2 × width, hidden]: each expert's gate, then its up.
        down: [experts × hidden, width]. Neither matrix is `reordered`.
        selection_bias: float32 [experts]. It is added to sigmoid scores for choosing, but not for weighing.
        scales: float32 [experts]. It multiplies their weights.
        gates_shared: the router has one more logit, whose sigmoid weighs the shared expert.
    """

    routing: Routing
    gate_up: Linear
    down: Linear
    activation: Activation = Activation.SILU
    selection_bias: Array | None = None
    scales: Array | None = None
    gates_shared: bool = False


class Normed(NamedTuple):
    """The value norm(`array`).

    Attributes:
        partial: what the op that returned this has already computed of it, in the backend's own form. The value
            is then good only until `array` changes, or another `AddResidual` runs.
    """

    array: Array
    norm: Norm
    partial: Any = None


class Gated(NamedTuple):
    """The value activation(gate, up). Each row of `array` is gate and then up.

    With `ups`, `array` is the gates alone, and up is as many columns of `ups`, from `first_up` on.
    """

    array: Array
    activation: Activation
    ups: Array | None = None
    first_up: int = 0

    @property
    def width(self) -> int:
        return self.array.shape[1] // (2 if self.ups is None else 1)


Operand = Array | Normed | Gated


class NormedSum(NamedTuple):
    """The value first + second. The op that reads it may overwrite the array of `first`."""

    first: Normed
    second: Normed


class Store(NamedTuple):
    """Write y to the first columns of `out`, and return `out`.

    It may be float32, and wider than y (a padded vocabulary). Its width is a multiple of 8, and its spare
    columns may be overwritten.
    """

    out: Array


class Gate(NamedTuple):
    """Return activation(gate, up), where y is gate and then up. The value lives in `memory`, of y's shape."""

    activation: Activation
    memory: Array


class AddResidual(NamedTuple):
    """stream += scale × post_norm(y). Return norm(stream), or without a norm, the stream.

    Attributes:
        stream_scale: an array of one number, which multiplies the sum.
    """

    stream: Array
    norm: Norm | None = None
    post_norm: Norm | None = None
    scale: float = 1.0
    stream_scale: Array | None = None


Epilogue = Store | Gate | AddResidual

Addend = Any
"""A term that a projection computes from its input and adds to y, in the backend's own form. See `LoraOps`."""


class MatrixShape(NamedTuple):
    """A dense projection. It has an `activation` if its epilogue is a `Gate`."""

    outputs: int
    inputs: int
    format: WeightFormat | None = None
    activation: Activation | None = None
    gives_logits: bool = False


class MixtureShape(NamedTuple):
    """`ExpertWeights` whose experts are `width` wide."""

    routing: Routing
    width: int
    gate_up_format: WeightFormat | None = None
    down_format: WeightFormat | None = None
    activation: Activation = Activation.SILU


@dataclass(frozen=True)
class GemmShapes:
    """The products of one rank's model, which kernels and scratch memory are chosen for.

    Attributes:
        layer_weights: how many weights a token meets in an average layer.
    """

    dtype: np.dtype
    hidden: int
    vocab: int
    matrices: frozenset[MatrixShape]
    mixtures: frozenset[MixtureShape] = frozenset()
    layer_weights: int = 0


class ModelOps(Protocol):
    """Arrays are contiguous [tokens, width] in the model's dtype. No op remembers an earlier one.

    Rows of padding tokens may hold anything, NaN too; they never reach another row.
    """

    @property
    def max_graph_tokens(self) -> int:
        """The largest step with prompts in it that gains from being padded and replayed as a graph."""

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array, first_id: int = 0) -> None:
        """out[i] = table[history[slot, position] - first_id] for each of `plan.tokens`; zeros outside the table.

        It starts only when all earlier work has ended.
        """

    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        """out = norm(x), in place or not; or with `samples` (as in `StepPlan`), the norm of those tokens' rows."""

    def gather(self, x: Array, samples: Array, *, out: Array) -> None:
        """out = the rows of the tokens that `samples` names."""

    def scale(self, x: Array, factor: float, *, cap: float = 0.0) -> None:
        """x = factor × x, and then, unless `cap` is 0, cap × tanh(x / cap). x may be float32."""

    def project(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: Addend = None) -> Operand:
        """Give y = linear(x) + addend(x) to the epilogue."""

    def add_residual(self, y: Array | NormedSum, epilogue: AddResidual) -> Operand:
        """The epilogue alone, for a y that is already in memory."""

    def mix_experts(
        self,
        x: Normed,
        logits: Array,
        experts: ExpertWeights,
        shared: Array | None,
        plan: StepPlan,
        epilogue: Store | AddResidual,
    ) -> Operand:
        """Give the epilogue y = the weighted sum of each token's experts of x, plus the `shared` expert's output.

        `logits` are the router's, in float32. Padding tokens choose no expert.
        """
