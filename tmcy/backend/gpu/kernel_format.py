"""How weights are stored on the GPU. cuda/gemm/formats.cuh describes the layouts."""

from __future__ import annotations

from typing import NamedTuple

from tmcy.backend.quantized import Fp4, Fp8, Int4, WeightFormat

UNIT = 128  # inputs
STRIP = 16  # rows


class KernelFormat(NamedTuple):
    """What a kernel must know of a `WeightFormat` when it is compiled."""

    bits: int
    group: int = UNIT
    floats: bool = False  # 4-bit codes are e2m1 numbers, not integers

    @classmethod
    def of(cls, format: WeightFormat | None) -> KernelFormat:
        """Groups of 64 are stored as two of 32."""
        if isinstance(format, Int4):
            return cls(4, UNIT if format.group == UNIT else 32)
        if isinstance(format, Fp4):
            return cls(4, format.group, floats=True)
        return cls(8 if isinstance(format, Fp8) else 16)

    @property
    def record_bytes(self) -> int:
        """Of one unit of one strip."""
        group_bytes = 0 if self.bits > 4 else 2 if self.floats else 4  # a scale, and for integers a zero
        return STRIP * (UNIT * self.bits // 8 + group_bytes * UNIT // self.group)
