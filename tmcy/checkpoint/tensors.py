"""A checkpoint's tensors, and the pieces of them that one rank holds.

Every tensor describes a matrix [outputs, inputs] or its outputs alone, be it the weights, their
codes, their scales or a bias. A rank holds a share of the outputs and a share of the inputs, and
a tensor's axes say what that means for it.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from tmcy.backend.rounding import ceil_div
from tmcy.checkpoint.fields import CheckpointError

WIDTH_UNIT = 64
"""Kernels need widths that are multiples of this."""


class Share(NamedTuple):
    """Elements [start, stop) of a dimension, followed by zeros up to `size`."""

    start: int
    stop: int
    size: int

    @staticmethod
    def whole(size: int) -> Share:
        return Share(0, size, size)

    def times(self, factor: int) -> Share:
        return Share(self.start * factor, self.stop * factor, self.size * factor)

    def shifted(self, offset: int) -> Share:
        return Share(self.start + offset, self.stop + offset, self.size)


class Part(NamedTuple):
    """A rank's rows and columns of a module's matrix. A module that is not `biased` never has a bias."""

    module: str
    matrix: tuple[int, int]
    rows: Share
    columns: Share
    biased: bool = True


class Axis(NamedTuple):
    """An axis with one element for every `step` outputs (dimension 0) or inputs (dimension 1)."""

    dimension: int
    step: int = 1


OUTPUTS, INPUTS = Axis(0), Axis(1)


class TensorSpec(NamedTuple):
    """One tensor of a checkpoint.

    Attributes:
        axes: None stands for an axis of one element, which every rank holds.
        dtype: what its elements must be, or None for any float. FP8 codes are uint8.
        mean, std: of the normal distribution that random weights are drawn from.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[Axis | None, ...]
    dtype: np.dtype | None = None
    mean: float = 0.0
    std: float = 0.02

    @staticmethod
    def of(name: str, matrix: tuple[int, ...], *axes: Axis | None, dtype: type | None = None) -> TensorSpec:
        return TensorSpec(name, _shape(matrix, axes), axes, None if dtype is None else np.dtype(dtype))

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Writers differ on axes of one element: a single scale may be (), (1,) or (1, 1)."""
        return shape == self.shape or [n for n in shape if n != 1] == [n for n in self.shape if n != 1]

    def cut(self, *shares: Share) -> Piece:
        try:
            return Piece(self, *_cut(self.axes, shares))
        except ValueError as error:
            raise CheckpointError(f"{self.name} {error}") from None


class Piece(NamedTuple):
    """`tensor[slices]`, padded with zeros at the end of each axis to `shape`."""

    spec: TensorSpec
    slices: tuple[slice, ...]
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def real_shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.slices)


# A mixture of experts has tens of thousands of tensors, and a handful of shapes.


@cache
def _shape(matrix: tuple[int, ...], axes: tuple[Axis | None, ...]) -> tuple[int, ...]:
    return tuple(ceil_div(matrix[axis.dimension], axis.step) if axis else 1 for axis in axes)


@cache
def _cut(axes: tuple[Axis | None, ...], shares: tuple[Share, ...]) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    slices, shape = [], []
    for axis in axes:
        (start, stop, size), step = (shares[axis.dimension], axis.step) if axis else (Share.whole(1), 1)
        if start < stop and start % step:
            raise ValueError(
                f"has blocks or a group_size of {step}, which ranks would cut at {start}; use a smaller tp"
            )
        slices.append(slice(start // step, ceil_div(stop, step)) if start < stop else slice(0, 0))
        shape.append(ceil_div(size, step))
    return tuple(slices), tuple(shape)
