"""Matrices that a checkpoint has quantised and the kernels read in 16 bits, such as a head or a router."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tmcy.backend.quantized import FP8_BLOCK
from tmcy.backend.reference.quantization import decode
from tmcy.checkpoint.formats import Encoding, Matrix
from tmcy.checkpoint.tensors import Share, TensorSpec

_RUN_ROWS = 2 * FP8_BLOCK  # whole blocks of scales


@dataclass(frozen=True)
class ExpandedTensor:
    """Stands for the values of a module's `tensors`, which are as the encoding lists them.

    Attributes:
        order: see `Int4Source.order`.
    """

    encoding: Encoding
    shape: Matrix
    tensors: Sequence[tuple[TensorSpec, np.ndarray]]
    order: np.ndarray | None

    def runs(self, rows: slice, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Those rows' values, a run after another. The host's cores share the work."""
        outputs, inputs = self.shape

        def run(start: int) -> np.ndarray:
            stop = min(start + _RUN_ROWS, outputs)
            shares = Share(start, stop, stop - start), Share.whole(inputs)
            arrays = [tensor.reshape(spec.shape)[spec.cut(*shares).slices] for spec, tensor in self.tensors]
            values = decode(self.encoding.source(arrays, (stop - start, inputs), self.order), inputs)
            return values[max(0, rows.start - start) : rows.stop - start].astype(dtype)

        with ThreadPoolExecutor() as pool:
            yield from pool.map(run, range(rows.start // _RUN_ROWS * _RUN_ROWS, rows.stop, _RUN_ROWS))
