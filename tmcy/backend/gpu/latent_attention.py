"""`LatentOps` on the GPU: launches cuda/latent/."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.gpu import quantized
from tmcy.backend.gpu.attention import CudaPagedOps
from tmcy.backend.gpu.attention_tiling import ROTARY
from tmcy.backend.gpu.latent_tiling import PRODUCT_COLUMNS, ProductTiling, block_bytes, latent_tiling
from tmcy.backend.gpu.lora import LoraAddend
from tmcy.backend.interface import Arena
from tmcy.backend.latent_attention import LatentParams, LatentShape
from tmcy.backend.layouts import PREFILL_TILE, Array, SplitPolicy, StepPlan
from tmcy.backend.quantized import Quantized
from tmcy.backend.rounding import ceil_div

if TYPE_CHECKING:
    from tmcy.backend.gpu.launcher import Launcher

PRODUCT_TOKENS = 512  # to a thread block, over which it spreads the cost of reading its weights


class CudaLatentOps(CudaPagedOps):
    """The keys' and values' matrices are applied to the queries and the outputs, so the cache is never expanded."""

    def __init__(
        self, launcher: Launcher, shape: LatentShape, arena: Arena, max_rows: int, max_query_tokens: int
    ) -> None:
        self._shape, self._tiling = shape, latent_tiling(shape, launcher.target)
        launcher.load([ROTARY, *self._tiling.variants])
        wave = launcher.multiprocessors // ceil_div(shape.heads, self._tiling.rows)
        super().__init__(launcher, block_bytes(shape), SplitPolicy(max(1, wave), 1), max_rows, max_query_tokens)
        self._partials = arena.empty(
            (self._max_items, max_query_tokens * shape.heads, shape.latent_dim + 8), np.float32
        )
        self._expanded = arena.empty((shape.heads * (shape.key_dim + shape.value_dim), shape.latent_dim), shape.dtype)

    def attend(
        self,
        queries: Array,
        latents: Array,
        params: LatentParams,
        rotary: Array,
        cache: Array,
        plan: StepPlan,
        *,
        scratch: Array,
        out: Array,
        addend: LoraAddend | None = None,
    ) -> None:
        shape, tiling, kernel = self._shape, self._tiling, self._launcher.kernel
        common = {**self._cache_fields(cache, plan), "absorbed": scratch, "heads": shape.heads}
        lists: list[tuple[dict[str, Any], int, int]] = []  # each work list, its length and its most tokens to an item
        if len(plan.prefill_work):
            fields = {"prefill": plan.prefill_work, "decode": None}
            lists.append((fields | common, len(plan.prefill_work), min(PREFILL_TILE, len(queries))))
        if len(plan.decode_work):
            fields = {"prefill": None, "decode": plan.decode_work}
            lists.append((fields | common, len(plan.decode_work), plan.max_query_tokens))

        up = params.up
        if isinstance(up, Quantized):
            quantized.expand(self._launcher, up, self._expanded)
            up = self._expanded
        for work, items, tokens in lists:
            kernel(tiling.prepare, "prepare_latents")(
                (tokens, items),
                256,
                queries=queries,
                latents=latents,
                gamma=params.norm_weight,
                rotary=rotary,
                eps=params.eps,
                key_dim=shape.key_dim,
                adjacent_pairs=shape.adjacent_pairs,
                **work,
            )
        self._multiply(tiling.absorb, queries, up, scratch, shape.latent_dim)
        if addend:
            addend.add_by_head(queries, shape, to_latents=True, out=scratch)
        softmax = {"partials": self._partials, "item_rows": self._partials.shape[1]}
        softmax["scale"] = params.scale * math.log2(math.e)
        for work, items, tokens in lists:
            grid = ceil_div(tokens * shape.heads, tiling.rows), items
            kernel(tiling.attend, "attend_latents")(grid, 256, shared_bytes=tiling.shared_bytes, **work, **softmax)
            if work["decode"] is not None:
                grid = tokens * shape.heads, items
                kernel(tiling.attend, "merge_latents")(grid, shape.latent_dim // 4, **work, **softmax)
        self._multiply(tiling.emit, scratch, up[shape.key_dim :], out, shape.value_dim)
        if addend:
            addend.add_by_head(scratch, shape, to_latents=False, out=out)

    def _multiply(self, tiling: ProductTiling, x: Array, weights: Array, out: Array, outputs: int) -> None:
        shape = self._shape
        self._launcher.kernel(tiling.variant, "head_product")(
            (outputs // PRODUCT_COLUMNS, shape.heads, ceil_div(len(x), PRODUCT_TOKENS)),
            256,
            shared_bytes=tiling.shared_bytes,
            x=x,
            weights=weights,
            out=out,
            tokens=len(x),
            x_width=x.shape[1] // shape.heads,
            out_width=out.shape[1] // shape.heads,
            head_rows=shape.key_dim + shape.value_dim,
        )
