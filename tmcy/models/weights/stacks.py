"""Tensors that hold one projection of all of a layer's experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tmcy.backend.layouts import Array
from tmcy.backend.quantized import FP8_BLOCK
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.files import DTYPES, StoredTensor
from tmcy.checkpoint.formats import Encoding, Float8, Matrix, Mxfp4, Nvfp4

Parts = Iterator[tuple[str, StoredTensor | Array]]


class StackedRows(NamedTuple):
    """A tensor [experts, outputs, ...] that stands in for a few tensors of each expert.

    Attributes:
        names: for each expert, the tensors that divide its outputs.
        interleaved: they take the outputs in turn, rather than a run each.
        transposed: the tensor is [experts, inputs, outputs].
        inputs: if not 0, a tensor whose last size is not this, but whose second is, is transposed too.
    """

    names: list[list[str]]
    interleaved: bool = False
    transposed: bool = False
    inputs: int = 0

    def split(self, given: str, tensor: StoredTensor | Array) -> Parts:
        """Views of the parts. Those of a stored tensor stay stored tensors where each is one run of bytes."""
        experts, each, shape = len(self.names), len(self.names[0]), tensor.shape
        transposed = self.transposed or len(shape) == 3 and shape[1] == self.inputs != shape[2]
        outputs = shape[1 + transposed] if len(shape) > 1 + transposed else 0
        if not math.prod(shape) or not outputs or shape[0] != experts or outputs % each:
            raise CheckpointError(f"{given} must hold a matrix for each of {experts} experts, not shape {shape}")
        height, interleaved = outputs // each, self.interleaved and each > 1
        if isinstance(tensor, StoredTensor) and (interleaved or transposed) and tensor.format in DTYPES:
            tensor = tensor.mapped()
        for expert, names in enumerate(self.names):
            for i, name in enumerate(names):
                if isinstance(tensor, StoredTensor):
                    size = tensor.nbytes // (experts * each)
                    offset = tensor.offset + (expert * each + i) * size
                    yield name, replace(tensor, offset=offset, nbytes=size, shape=(height, math.prod(shape[2:])))
                else:
                    rows = tensor[expert].T if transposed else tensor[expert].reshape(outputs, -1)
                    yield name, rows[i::each] if interleaved else rows[i * height : (i + 1) * height]


class StackedNumbers(NamedTuple):
    """A scale for each expert, or one for them all. An expert's gate and up share it."""

    names: list[list[str]]

    def split(self, given: str, tensor: StoredTensor | Array) -> Parts:
        experts, count = len(self.names), math.prod(tensor.shape)
        if count not in (1, experts):
            raise CheckpointError(f"{given} must hold one number, or {experts}, not shape {tensor.shape}")
        for expert, names in enumerate(self.names):
            index = expert % count
            if isinstance(tensor, StoredTensor):
                size = tensor.nbytes // count
                number = replace(tensor, offset=tensor.offset + index * size, nbytes=size, shape=(1,))
            else:
                number = tensor.reshape(count)[index : index + 1]
            yield from ((name, number) for name in names)


class UnevenBlocks(NamedTuple):
    """Stacked FP8 scales whose blocks may span a gate and an up, or whose shape may not tell if they are transposed."""

    matrix: Matrix

    def split(self, given: str, tensor: StoredTensor | Array) -> Parts:
        raise CheckpointError(
            f"{given} stacks the scales of {FP8_BLOCK}×{FP8_BLOCK} blocks, but an expert's matrices, {self.matrix}, "
            "are not made of whole blocks of their own; use a checkpoint with tensors for each expert"
        )


Stack = StackedRows | StackedNumbers | UnevenBlocks


def stacks_of(
    experts: list[list[str]], matrix: Matrix, encoding: Encoding | None, *, bias: bool, interleaved: bool
) -> dict[str, Stack]:
    """The stacks that may hold some modules of each expert, by what their names add to gate_up_proj or down_proj.

    Args:
        experts: each expert's modules, which all have a `matrix` of that shape.
        interleaved: as for `Experts`.
    """

    def names(tensor: str) -> list[list[str]]:
        return [[f"{module}.{tensor}" for module in modules] for modules in experts]

    def like_weights(tensor: str, inputs: int) -> StackedRows:
        return StackedRows(names(tensor), interleaved, transposed=interleaved, inputs=inputs)

    outputs_first = ["bias"] * bias + ["blocks", "scales"] * isinstance(encoding, Mxfp4)
    stacks: dict[str, Stack] = {f"_{tensor}": StackedRows(names(tensor), interleaved) for tensor in outputs_first}
    stacks[""] = like_weights("weight", matrix[1])
    for scales in encoding.tensors("", matrix)[1:] if isinstance(encoding, Float8 | Nvfp4) else ():
        tensor, (rows, _) = scales.name.lstrip("."), scales.axes
        suffix = "_scale_inv" if tensor == "weight_scale_inv" else f"_{tensor}"  # transformers' name, or ModelOpt's
        if rows is None:
            stacks[suffix] = StackedNumbers(names(tensor))
        elif rows.step > 1 and (interleaved or any(size % rows.step for size in matrix)):
            stacks[suffix] = UnevenBlocks(matrix)
        else:
            stacks[suffix] = like_weights(tensor, scales.shape[1])
    return stacks
