"""Quantised weights at the seam.

A checkpoint's reader describes its tensors as a *source*. `Device.pack` turns sources into the rows
of a `Quantized` matrix, whose layout is the backend's own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tmcy.backend.layouts import Array

FP8_BLOCK = 128
"""Inputs that share a scale in a packed FP8 matrix."""


@dataclass(frozen=True)
class Int4:
    """w = (code - zero) × scale, with a zero and a scale for every `group` inputs of a row.

    `group` is 32, 64 or 128. The last group may be short, and a source's groups may be any multiple.
    A 16-bit source is rounded to nearest, group by group, in float32: with low = min(0, w) and
    high = max(0, w), scale = (high - low) / 15 rounded to the model's dtype (1 if that gives 0),
    zero = round(-low / scale) and code = round(w / scale) + zero, both clipped to 0 .. 15.

    Attributes:
        reordered: the inputs are stored in the order of the sources' `order` (GPTQ's desc_act).
    """

    group: int = 128
    reordered: bool = False


@dataclass(frozen=True)
class Fp8:
    """w = e4m3 code × scale, with a float32 scale for every `rows` × `FP8_BLOCK` weights.

    `rows` is 128 where every source starts on such a row and has no finer scales, and otherwise 1.
    A 16-bit source gets scale = max |w| / 448 (1 if that is 0), and codes rounded to nearest.
    """

    rows: int = 128


@dataclass(frozen=True)
class Fp4:
    """w = e2m1 code × scale, with a scale in the model's dtype for every `group` inputs of a row.

    A 16-bit source gets, for groups of 32 (MXFP4), the scale 2^(⌊log2 max |w|⌋ - 2), and for groups of 16 (NVFP4),
    max |w| / 6 rounded to the model's dtype. Either is at least 2^-24. Codes are rounded to nearest, ties to even, and
    clipped to ±6. So the values of an MXFP4 matrix give that matrix again.
    """

    group: int


WeightFormat = Int4 | Fp8 | Fp4


@dataclass(frozen=True)
class Quantized:
    """A matrix of `shape` [outputs, inputs], made by `Device.quantized`. Only its backend reads `arrays`."""

    format: WeightFormat
    shape: tuple[int, int]
    arrays: tuple[Array, ...]


@dataclass(frozen=True)
class Nibbles:
    """A matrix [outputs, columns] of 4-bit numbers, eight to an int32.

    Attributes:
        words: a device array of any strides, with outputs first (pass a transposed view if need be),
            and an eighth as long on the packed axis, rounded up.
        axis: the packed one: 0 for outputs, 1 for columns.
        places: element 8 i + j of that axis is in bits 4 × places[j] and up of word i.
        offset: is added to each word, with carries, before it is taken apart (for the zeros of GPTQ v1).
    """

    words: Array
    axis: Literal[0, 1]
    places: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6, 7)
    offset: int = 0


@dataclass(frozen=True)
class Int4Source:
    """Stored column c is column `order[c]` of `codes`, and belongs to group c // `group`.

    Attributes:
        scales: [outputs, groups], of any float dtype and strides.
        zeros: [outputs, groups], or None where every zero is 8.
        group: inputs to a group; all of them for per-channel scales.
        order: contiguous int32 [inputs], or None for no reordering. Sources of one matrix must agree.
    """

    codes: Nibbles
    scales: Array
    zeros: Nibbles | None
    group: int
    order: Array | None = None


@dataclass(frozen=True)
class Fp8Source:
    """w[r, c] = codes[r, c] × scales[r // block[0], c // block[1]].

    Attributes:
        codes: uint8 [outputs, inputs], the bits of e4m3 numbers, of any strides.
        scales: two-dimensional, of any float dtype and strides.
        block: (128, 128), (1, inputs) or (outputs, inputs).
    """

    codes: Array
    scales: Array
    block: tuple[int, int]


@dataclass(frozen=True)
class Fp4Source:
    """MXFP4, or with a `tensor_scale`, NVFP4.

    Attributes:
        codes: uint8 [outputs, inputs / 2], two e2m1 numbers to a byte, the first in its low half.
        scales: uint8 [outputs, groups]. For MXFP4 a byte e stands for 2^(e - 127); for NVFP4 it is an e4m3 number.
        tensor_scale: a float [1, 1], which multiplies the scales, or `divides` them.
    """

    codes: Array
    scales: Array
    tensor_scale: Array | None = None
    divides: bool = False


Source = Int4Source | Fp8Source | Fp4Source
