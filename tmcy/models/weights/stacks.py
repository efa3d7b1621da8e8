"""Tensors that hold one projection of all of a layer's experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tmcy.backend.layouts import Array
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.files import DTYPES, StoredTensor


class Stack(NamedTuple):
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

    def split(self, given: str, tensor: StoredTensor | Array) -> Iterator[tuple[str, StoredTensor | Array]]:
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
