"""How a block joins the residual stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import AddResidual, Epilogue, Norm, Operand
from tmcy.models.step import Step


class Block(Protocol):
    """A mixer or an FFN with its weights."""

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        """Give the block's output, summed over the ranks, to the epilogue, and return what that makes."""


@dataclass(frozen=True)
class Branch:
    """A block in its place: x = stream_scale × (x + scale × post_norm(block(pre_norm(x))))."""

    pre_norm: Norm | None
    block: Block
    post_norm: Norm | None
    scale: float
    stream_scale: Array | None = None

    def forward(self, x: Operand, step: Step, norm: Norm | None) -> Operand:
        """Take the stream under `pre_norm`, and return the new stream under `norm`."""
        return self.block.forward(x, step, self.epilogue(step, norm))

    def epilogue(self, step: Step, norm: Norm | None) -> AddResidual:
        return AddResidual(step.residual, norm, self.post_norm, self.scale, self.stream_scale)
