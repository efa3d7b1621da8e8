"""How checkpoints store a quantised matrix. A new weight format is a class here and a reader of its config.

An encoding names a module's tensors, and describes them, once on the device, as a source for
`Device.pack`. The formats' own libraries define these layouts: AutoAWQ, GPTQModel, compressed-tensors,
ModelOpt and, for FP8 and MXFP4, transformers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.backend.quantized import (
    FP8_BLOCK,
    Fp4,
    Fp4Source,
    Fp8,
    Fp8Source,
    Int4,
    Int4Source,
    Nibbles,
    Source,
    WeightFormat,
)
from tmcy.checkpoint.tensors import INPUTS, OUTPUTS, Axis, TensorSpec

Matrix = tuple[int, int]

_EIGHT_OUTPUTS, _EIGHT_INPUTS = Axis(0, 8), Axis(1, 8)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


class Encoding(Protocol):
    @property
    def format(self) -> WeightFormat:
        """What the matrix is packed as."""

    @property
    def unit(self) -> int:
        """Tensor parallelism cuts an FFN at multiples of this."""

    @property
    def group_index(self) -> str | None:
        """The suffix of the tensor that gives each input's group, if the format has one."""

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]: ...

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Source | Array:
        """`arrays` are as in `tensors`."""


@dataclass(frozen=True)
class Unquantized:
    """A 16-bit matrix that is quantised as it is loaded."""

    format: WeightFormat
    unit = FP8_BLOCK
    group_index = None

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [TensorSpec.of(f"{module}.weight", matrix, OUTPUTS, INPUTS)]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Array:
        return arrays[0]


@dataclass(frozen=True)
class Grouped:
    """What the 4-bit encodings share. `group` is 0 for one scale per output."""

    group: int
    reordered: bool = False

    @property
    def format(self) -> Int4:
        return Int4(min(self.group or 128, 128), self.reordered)

    @property
    def unit(self) -> int:
        return max(self.group, 64)

    @property
    def _groups(self) -> Axis | None:
        return Axis(1, self.group) if self.group else None


@dataclass(frozen=True)
class Awq(Grouped):
    """Inputs first. A word holds eight outputs, the even ones in its low half."""

    group_index = None

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [
            TensorSpec.of(f"{module}.qweight", matrix, INPUTS, _EIGHT_OUTPUTS, dtype=np.int32),
            TensorSpec.of(f"{module}.scales", matrix, self._groups, OUTPUTS),
            TensorSpec.of(f"{module}.qzeros", matrix, self._groups, _EIGHT_OUTPUTS, dtype=np.int32),
        ]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Int4Source:
        codes, scales, zeros = (array.T for array in arrays)
        return Int4Source(
            Nibbles(codes, 0, _AWQ_PLACES), scales, Nibbles(zeros, 0, _AWQ_PLACES), self.group or matrix[1]
        )


@dataclass(frozen=True)
class Gptq(Grouped):
    """Inputs first. A word of codes holds eight inputs, and a word of zeros eight outputs.

    Version 1 stores each word of zeros less 0x11111111, so a zero point of 0 borrows from its neighbour.
    """

    version: int = 1
    group_index = "g_idx"

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [
            TensorSpec.of(f"{module}.qweight", matrix, _EIGHT_INPUTS, OUTPUTS, dtype=np.int32),
            TensorSpec.of(f"{module}.scales", matrix, self._groups, OUTPUTS),
            TensorSpec.of(f"{module}.qzeros", matrix, self._groups, _EIGHT_OUTPUTS, dtype=np.int32),
        ]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Int4Source:
        codes, scales, zeros = (array.T for array in arrays)
        offset = 0x11111111 if self.version == 1 else 0
        return Int4Source(Nibbles(codes, 1), scales, Nibbles(zeros, 0, offset=offset), self.group or matrix[1], order)


@dataclass(frozen=True)
class PackQuantized(Grouped):
    """compressed-tensors' int4: outputs first. Signed codes and zeros are both stored plus 8, which cancels."""

    symmetric: bool = True
    group_index = "weight_g_idx"

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [
            TensorSpec.of(f"{module}.weight_packed", matrix, OUTPUTS, _EIGHT_INPUTS, dtype=np.int32),
            TensorSpec.of(f"{module}.weight_scale", matrix, OUTPUTS, self._groups),
            TensorSpec.of(f"{module}.weight_zero_point", matrix, _EIGHT_OUTPUTS, self._groups, dtype=np.int32),
        ][: 2 if self.symmetric else 3]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Int4Source:
        zeros = None if self.symmetric else Nibbles(arrays[2], 0)
        return Int4Source(Nibbles(arrays[0], 1), arrays[1], zeros, self.group or matrix[1], order)


@dataclass(frozen=True)
class Float8:
    """e4m3 codes, times a scale for each "block", "channel" or "tensor". One named "_inv" multiplies too."""

    strategy: str
    scale_name: str = "weight_scale"
    unit = FP8_BLOCK
    group_index = None

    @property
    def format(self) -> Fp8:
        return Fp8(1 if self.strategy == "channel" else FP8_BLOCK)

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        blocks = Axis(0, FP8_BLOCK), Axis(1, FP8_BLOCK)
        axes = {"block": blocks, "channel": (OUTPUTS, None), "tensor": (None, None)}[self.strategy]
        return [
            TensorSpec.of(f"{module}.weight", matrix, OUTPUTS, INPUTS, dtype=np.uint8),
            TensorSpec.of(f"{module}.{self.scale_name}", matrix, *axes),
        ]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Fp8Source:
        block = {"block": (FP8_BLOCK, FP8_BLOCK), "channel": (1, matrix[1]), "tensor": matrix}[self.strategy]
        return Fp8Source(arrays[0], arrays[1], block)


@dataclass(frozen=True)
class Mxfp4:
    """e2m1 `codes`, two to a byte, and a byte of exponent for every 32. The fields are the tensors' suffixes."""

    codes: str
    scales: str
    format = Fp4(32)
    unit = 64
    group_index = None

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [
            TensorSpec.of(f"{module}.{self.codes}", matrix, OUTPUTS, Axis(1, 2), dtype=np.uint8),
            TensorSpec.of(f"{module}.{self.scales}", matrix, OUTPUTS, Axis(1, 32), dtype=np.uint8),
        ]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Fp4Source:
        return Fp4Source(arrays[0], arrays[1])


@dataclass(frozen=True)
class Nvfp4:
    """e2m1 `codes`, an e4m3 scale for every 16, and one `tensor_scale` that multiplies or `divides` those."""

    codes: str
    tensor_scale: str
    divides: bool
    format = Fp4(16)
    unit = 64
    group_index = None

    def tensors(self, module: str, matrix: Matrix) -> list[TensorSpec]:
        return [
            TensorSpec.of(f"{module}.{self.codes}", matrix, OUTPUTS, Axis(1, 2), dtype=np.uint8),
            TensorSpec.of(f"{module}.weight_scale", matrix, OUTPUTS, Axis(1, 16), dtype=np.uint8),
            TensorSpec.of(f"{module}.{self.tensor_scale}", matrix, None, None),
        ]

    def source(self, arrays: Sequence[Array], matrix: Matrix, order: Array | None) -> Fp4Source:
        return Fp4Source(arrays[0], arrays[1], arrays[2], self.divides)
