"""How weights are stored on the GPU. cuda/gemm/formats.cuh describes the layouts."""

from __future__ import annotations

from typing import NamedTuple

from tmcy.backend.quantized import Fp8, Int4, WeightFormat

UNIT = 128  # inputs
STRIP = 16  # rows


class KernelFormat(NamedTuple):
    """What a kernel must know of a `WeightFormat` when it is compiled."""

    bits: int
    group: int = UNIT

    @classmethod
    def of(cls, format: WeightFormat | None) -> KernelFormat:
        """Groups of 64 are stored as two of 32."""
        if isinstance(format, Int4):
            return cls(4, UNIT if format.group == UNIT else 32)
        return cls(8 if isinstance(format, Fp8) else 16)

    @property
    def record_bytes(self) -> int:
        """Of one unit of one strip."""
        return STRIP * UNIT * self.bits // 8 + (STRIP * 4 * UNIT // self.group if self.bits == 4 else 0)
