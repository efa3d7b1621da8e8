"""The CPU as a `Device` whose ops are batch-invariant.

BLAS orders a product's sums by its shape, so these ops give it one token at a time.
"""

from __future__ import annotations

import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape
from tmcy.backend.interface import Arena
from tmcy.backend.invariance import InvariantDevice, covered
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import GemmShapes
from tmcy.backend.reference.attention import ReferenceAttentionOps, Run
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.backend.reference.model import ReferenceModelOps

CACHED_WEIGHTS = 2**16  # as many as stay in the CPU's cache while the tokens go by


class InvariantModelOps(ReferenceModelOps):
    def _multiply(self, x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        rows = max(1, CACHED_WEIGHTS // matrix.shape[1])
        return np.hstack([(x[:, None] @ matrix[first : first + rows].T)[:, 0] for first in range(0, len(matrix), rows)])


class InvariantAttentionOps(ReferenceAttentionOps):
    def sum_squares(self, qkv: Array, *, out: Array) -> None:
        for token in range(len(qkv)):
            super().sum_squares(qkv[token : token + 1], out=out[token : token + 1])

    def _attention(self, queries: np.ndarray, cells: np.ndarray, run: Run, attention: AttentionParams) -> np.ndarray:
        attend = super()._attention
        if self._shape.bidirectional and run.decoding:  # a drafter's block, which always comes whole
            return attend(queries, cells, run, attention)
        tokens = zip(np.ascontiguousarray(queries)[:, None], run.positions[:, None], strict=True)
        return np.concatenate([attend(query, cells, run._replace(positions=at), attention) for query, at in tokens])


class InvariantReferenceDevice(InvariantDevice, ReferenceDevice):
    def model_ops(self, shapes: GemmShapes, arena: Arena, *, max_tokens: int) -> InvariantModelOps:
        return InvariantModelOps(self.driver, shapes.vocab)

    def attention_ops(
        self, shape: AttentionShape | LatentShape, arena: Arena, *, max_rows: int, max_query_tokens: int = 1
    ) -> InvariantAttentionOps:
        return InvariantAttentionOps(self.driver, covered(shape), max_query_tokens)
