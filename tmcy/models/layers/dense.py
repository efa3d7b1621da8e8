"""The gated feed-forward network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tmcy.backend.model_ops import Activation, Epilogue, Gate, Linear, Operand
from tmcy.checkpoint.tensors import Part
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class Dense:
    """down(activation(gate(x)) ⊙ up(x)). Each rank holds a run of the `width` columns.

    Attributes:
        gate_up: the two modules, or one that holds the gate's rows and then those of up.
    """

    width: int
    activation: Activation = Activation.SILU
    bias: bool = False
    module: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    def build(self, weights: WeightBuilder, parent: str) -> DenseBlock:
        gate_up, down = self.parts(weights, [f"{parent}.{self.module}"])
        return DenseBlock(
            gate_up=weights.linear(gate_up, bias=self.bias, activation=self.activation),
            down=weights.linear(down, bias=self.bias, summed=True),
            activation=self.activation,
            scratch=weights.scratch("gate_up", 2 * down[0].columns.size),
        )

    def parts(self, weights: WeightBuilder, ffns: Sequence[str]) -> tuple[list[Part], list[Part]]:
        """This rank's rows of gate and up, and its columns of down, for each of some modules of this shape."""
        width, hidden, own = self.width, weights.hidden, weights.share_columns(self.width)
        if len(self.gate_up) == 2:
            halves = [(name, width, own) for name in self.gate_up]
        else:
            halves = [(self.gate_up[0], 2 * width, rows) for rows in (own, own.shifted(width))]
        return (
            [Part(f"{ffn}.{name}", (size, hidden.size), rows, hidden) for ffn in ffns for name, size, rows in halves],
            [Part(f"{ffn}.{self.down}", (hidden.size, width), hidden, own) for ffn in ffns],
        )


@dataclass(frozen=True)
class DenseBlock:
    gate_up: Linear
    down: Linear
    activation: Activation
    scratch: Scratch

    def gated(self, x: Operand, step: Step) -> Operand:
        return step.ops.project(x, self.gate_up, Gate(self.activation, step.buffers[self.scratch]))

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        return step.summed(step.ops.project, self.gated(x, step), self.down, epilogue=epilogue)
