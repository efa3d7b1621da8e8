"""Launches cuda/attention/."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape, ProjectionNorms, QkvLayout, Rope
from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.tensor_map import token_map
from tmcy.backend.gpu.variants import ALIGNMENT_BYTES, SLAB_WIDTH
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, Array, SplitPolicy, StepPlan
from tmcy.backend.rounding import ceil_div

if TYPE_CHECKING:
    from tmcy.backend.gpu.launcher import Launcher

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


ROTARY = Variant.of("attention/rotary.cu")


def block_bytes(shape: AttentionShape) -> int:
    """Codes come with a float16 scale and zero for each token."""
    return shape.kv_heads * 2 * BLOCK_TOKENS * (shape.head_dim * shape.kv_bits // 8 + (4 if shape.kv_bits < 16 else 0))


def kernel_variants(target: Target, shape: AttentionShape, stages: int) -> list[Variant]:
    """Decode, prepare and prefill."""
    macros = {"BFLOAT16": int(shape.dtype != np.float16), "FLOAT16_OPERANDS": int(shape.kv_bits < 16)}
    macros |= {"HEAD_DIM": shape.head_dim, "KV_BITS": shape.kv_bits}
    prefill = "attention/prefill_hopper.cu" if target.hopper else "attention/prefill_portable.cu"
    return [
        Variant.of("attention/decode.cu", STAGES=stages, **macros),
        Variant.of("attention/prepare.cu", **macros),
        Variant.of(prefill, STAGES=PREFILL_STAGES, **macros),
    ]


def _refuse(**unsupported: object) -> None:
    for name, used in unsupported.items():
        if used:
            raise ValueError(f"the GPU backend has no attention kernel for this {name}")


class CudaAttentionOps:
    def __init__(
        self, launcher: Launcher, shape: AttentionShape, arena: Arena, max_rows: int, max_query_tokens: int
    ) -> None:
        _refuse(
            head_dim=shape.head_dim not in HEAD_DIMS,
            rotary_dim=shape.rotary_dim != shape.head_dim,
            num_attention_heads=shape.group > MAX_GROUP,
            layout=shape.layout not in (QkvLayout.QKV, QkvLayout.INTERLEAVED),
            max_query_tokens=max_query_tokens > 1,
        )
        self._launcher, self._shape = launcher, shape
        self._block_bytes = block_bytes(shape) // shape.kv_heads  # one KV head's keys and values
        stages, resident = DECODE_RINGS[shape.head_dim, shape.kv_bits]
        stages = min(stages, (launcher.shared_bytes_per_block - 8192) // self._block_bytes)
        self._decode_bytes = stages * self._block_bytes + ALIGNMENT_BYTES
        self._decode, self._prepare, self._prefill = kernel_variants(launcher.target, shape, stages)
        launcher.load([ROTARY, self._decode, self._prepare, self._prefill])

        # One wave of blocks, and no share smaller than the ring, which fills before the wait anyway.
        resident = min(resident, launcher.shared_bytes_per_multiprocessor // self._decode_bytes)
        self.split_policy = SplitPolicy(max(1, resident * launcher.multiprocessors // shape.kv_heads), stages)
        items = max_rows + self.split_policy.items
        self._partials = arena.empty((items, shape.heads, shape.head_dim + 8), np.float32)
        self._arrivals = arena.zeros((items, shape.kv_heads), np.int32)

    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        _refuse(rope=rope.long_frequencies is not None)
        self._launcher.kernel(ROTARY, "rotary")(
            (len(out),),
            len(rope.frequencies),
            tokens=plan.tokens,
            frequencies=rope.frequencies,
            out=out,
            amplitude=rope.amplitude,
            dynamic_factor=rope.dynamic_factor,
            original_length=rope.original_length,
        )

    def sum_squares(self, qkv: Array, *, out: Array) -> None:
        _refuse(norm=True)

    def normalize_projections(self, qkv: Array, squares: Array, norms: ProjectionNorms) -> None:
        _refuse(norm=True)

    def attend(
        self, qkv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        norms = attention.norms
        _refuse(
            norm=norms and (norms.q_weight is None or norms.k_weight is None or norms.centred or norms.values),
            sink=attention.sinks is not None,
            query_growth=attention.query_growth,
        )
        layer = {
            "qkv": qkv,
            "out": out,
            "cache": cache.data.ptr,
            "block_stride": cache.strides[0],
            "blocks": plan.blocks,
            "rotary": rotary,
            "q_gamma": norms and norms.q_weight,
            "k_gamma": norms and norms.k_weight,
            "eps": norms.eps if norms else 0.0,
            "scale": attention.scale * math.log2(math.e),
            "window": attention.window,
            "kv_heads": self._shape.kv_heads,
            "group": self._shape.heads // self._shape.kv_heads,
            "interleaved": self._shape.layout is QkvLayout.INTERLEAVED,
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
