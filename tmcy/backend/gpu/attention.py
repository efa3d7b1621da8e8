"""Launches cuda/attention/."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.tensor_map import token_map
from tmcy.backend.gpu.variants import ALIGNMENT_BYTES, SLAB_WIDTH
from tmcy.backend.interface import Arena, Attention, ModelShape
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, Array, SplitPolicy, StepPlan
from tmcy.backend.rounding import ceil_div

HEAD_DIMS = (64, 128)
MAX_GROUP = 16  # query heads to a KV head: the rows of one mma
DECODE_RINGS = {  # by head size and KV bits: the ring's stages, and the thread blocks to an SM
    (128, 16): (3, 2),
    (64, 16): (4, 3),
    (128, 8): (3, 3),
    (64, 8): (4, 3),
    (128, 4): (4, 3),
    (64, 4): (4, 3),
}
PREFILL_STAGES = 2
PREPARE_TOKENS = 4  # to a block


def page_bytes(shape: ModelShape) -> int:
    """Codes come with a float16 scale and zero for each token."""
    return BLOCK_TOKENS * (shape.head_dim * shape.kv_bits // 8 + (4 if shape.kv_bits < 16 else 0))


class PagedAttention:
    def __init__(self, launcher: Launcher, shape: ModelShape, arena: Arena, max_rows: int) -> None:
        self._launcher, self._shape = launcher, shape
        self._block_bytes = 2 * page_bytes(shape)  # one KV head's keys and values
        stages, resident = DECODE_RINGS[shape.head_dim, shape.kv_bits]
        stages = min(stages, (launcher.shared_bytes_per_block - 8192) // self._block_bytes)
        self._decode_bytes = stages * self._block_bytes + ALIGNMENT_BYTES
        self._decode = variants.decode(shape, stages)
        self._prepare = variants.prepare(shape)
        self._prefill = variants.prefill(launcher.target, shape, PREFILL_STAGES)
        self.variants = {self._decode, self._prepare, self._prefill}

        # One wave of blocks, and no share smaller than the ring, which fills before the wait anyway.
        resident = min(resident, launcher.shared_bytes_per_multiprocessor // self._decode_bytes)
        self.split_policy = SplitPolicy(max(1, resident * launcher.multiprocessors // shape.kv_heads), stages)
        items = max_rows + self.split_policy.items
        self._partials = arena.empty((items, shape.heads, shape.head_dim + 8), np.float32)
        self._arrivals = arena.zeros((items, shape.kv_heads), np.int32)

    def __call__(
        self, qkv: Array, attention: Attention, rotary: Array, cache: Array, plan: StepPlan, out: Array
    ) -> None:
        q_norm, k_norm = attention.q_norm, attention.k_norm
        layer = {
            "qkv": qkv,
            "out": out,
            "cache": cache,
            "blocks": plan.blocks,
            "rotary": rotary,
            "q_gamma": q_norm and q_norm.weight,
            "k_gamma": k_norm and k_norm.weight,
            "eps": q_norm.eps if q_norm else 0.0,
            "scale": attention.scale * math.log2(math.e),
            "window": attention.window,
            "kv_heads": self._shape.kv_heads,
            "group": self._shape.heads // self._shape.kv_heads,
            "interleaved": attention.interleaved,
        }
        # Decode comes last: it reads the cache before its wait, which is safe only because the prefill
        # kernel lets it start after the cache write has ended.
        if len(plan.prefill_work):
            self._attend_prefill(layer, plan.prefill_work)
        if len(plan.decode_work):
            self._attend_decode(layer, plan.decode_work)

    def _attend_prefill(self, layer: dict[str, Any], work: Array) -> None:
        launcher, heads = self._launcher, self._shape.heads
        prepare = launcher.kernel(self._prepare, "prepare_prefill")
        attend = launcher.kernel(self._prefill, "attend_prefill")
        prepare((len(work), ceil_div(min(PREFILL_TILE, len(layer["qkv"])), PREPARE_TOKENS)), 256, work=work, **layer)
        tile_bytes = PREFILL_TILE * self._shape.head_dim * 2
        if not launcher.target.hopper:
            shared_bytes = 2 * self._block_bytes + tile_bytes + ALIGNMENT_BYTES
            attend((heads, len(work)), 256, shared_bytes=shared_bytes, work=work, **layer)
            return
        attend(
            (min(launcher.multiprocessors, heads * len(work)),),
            384,
            shared_bytes=3 * PREFILL_STAGES * tile_bytes + ALIGNMENT_BYTES,
            queries=token_map(layer["qkv"], rows=PREFILL_TILE, slabs=self._shape.head_dim // SLAB_WIDTH),
            work=work,
            items=len(work),
            **layer,
        )

    def _attend_decode(self, layer: dict[str, Any], work: Array) -> None:
        if len(work) > len(self._partials):
            raise ValueError(f"a step has {len(work)} decode work items; there is room for {len(self._partials)}")
        self._launcher.kernel(self._decode, "attend_decode")(
            (self._shape.kv_heads, len(work)),
            128,
            shared_bytes=self._decode_bytes,
            work=work,
            partials=self._partials,
            arrivals=self._arrivals,
            **layer,
        )
