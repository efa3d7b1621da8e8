"""Launches cuda/attention/invariant/."""

from __future__ import annotations

from typing import Any

import numpy as np

from tmcy.backend.attention import AttentionShape
from tmcy.backend.gpu import attention_tiling
from tmcy.backend.gpu.attention import CudaAttentionOps, CudaPagedOps, place_fields
from tmcy.backend.gpu.attention_tiling import MMA_ROWS, ROTARY
from tmcy.backend.gpu.invariant.attention_tiling import DECODE_THREADS, SHORTEST_SEGMENT, invariant_tiling
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import BLOCK_TOKENS, SharedPrefixes, SplitPolicy, StepPlan
from tmcy.backend.rounding import ceil_div

DECODE_BLOCKS_PER_SM = 4  # two waves, since segments differ in length


class InvariantAttentionOps(CudaAttentionOps):
    """The same launches, of other kernels. The cache has 16 bits."""

    def __init__(
        self, launcher: Launcher, shape: AttentionShape, arena: Arena, max_rows: int, max_query_tokens: int
    ) -> None:
        attention_tiling.check_shape(shape, max_query_tokens)
        self._shape, self._stored_dim = shape, attention_tiling.stored_dim(shape)
        self._heads = place_fields(shape.places) | {"kv_heads": shape.kv_heads, "group": shape.group}
        self._tiling = tiling = invariant_tiling(shape, launcher.target)
        self._prepare, self._prefill = tiling.prepare, tiling.prefill
        self._norms = attention_tiling.projection_norms(shape)
        launcher.load([ROTARY, self._norms, tiling.prepare, tiling.prefill.variant, tiling.decode])

        items = DECODE_BLOCKS_PER_SM * launcher.multiprocessors // (shape.kv_heads * self._row_tiles(1))
        policy = SplitPolicy(max(1, items), SHORTEST_SEGMENT // BLOCK_TOKENS)
        CudaPagedOps.__init__(self, launcher, attention_tiling.block_bytes(shape), policy, max_rows, max_query_tokens)
        blocks = self._max_items * shape.kv_heads * self._row_tiles(max_query_tokens)
        self._results = arena.empty((blocks, tiling.result_floats), np.float32)
        self._arrivals = arena.zeros((blocks,), np.int32)

    def _row_tiles(self, tokens: int) -> int:
        return ceil_div(tokens * self._shape.group, MMA_ROWS)

    def _attend_decode(self, layer: dict[str, Any], shared: SharedPrefixes | None, plan: StepPlan) -> None:
        """The policy asks for no shared prefixes, whose shares would depend on the batch."""
        work, tokens = plan.decode_work, plan.max_query_tokens
        self._launcher.kernel(self._tiling.decode, "attend_decode")(
            (self._shape.kv_heads * self._row_tiles(tokens), len(work)),
            DECODE_THREADS,
            shared_bytes=self._tiling.decode_bytes,
            work=work,
            results=self._results,
            arrivals=self._arrivals,
            row_tiles=self._row_tiles(tokens),
            **layer,
        )
