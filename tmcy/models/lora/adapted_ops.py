"""The ops that the layers get in a step with adapters."""

from __future__ import annotations

from typing import Any

from tmcy.backend.lora import LoraOps
from tmcy.backend.model_ops import Addend, Epilogue, Linear, ModelOps, Operand


class AdaptedOps:
    """`ModelOps` whose adaptable projections take LoRA's addend."""

    def __init__(self, ops: ModelOps, lora: LoraOps) -> None:
        self._ops, self._lora = ops, lora

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def addend(self, linear: Linear) -> Addend:
        return None if linear.site is None else self._lora.addend(linear.site)

    def project(self, x: Operand, linear: Linear, epilogue: Epilogue) -> Operand:
        return self._ops.project(x, linear, epilogue, self.addend(linear))


def addend_of(linear: Linear, ops: ModelOps | AdaptedOps) -> Addend:
    """For a layer that applies a matrix in another way than by `project`. None in a step without adapters."""
    return ops.addend(linear) if isinstance(ops, AdaptedOps) else None
