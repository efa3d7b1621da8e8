"""`AttentionOps` on the GPU: launches cuda/attention/."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape, HeadPlaces, ProjectionNorms, Rope
from tmcy.backend.gpu import attention_tiling as tiling
from tmcy.backend.gpu.attention_tiling import ROTARY
from tmcy.backend.gpu.slabs import SLAB_WIDTH
from tmcy.backend.gpu.tma import token_map
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, Array, SharedPrefixes, SharingPolicy, SplitPolicy, StepPlan
from tmcy.backend.rounding import ceil_div

if TYPE_CHECKING:
    from tmcy.backend.gpu.launcher import Launcher

PREPARE_TOKENS = 4  # to a thread block
MAX_PIECES = 2  # of a work item. More would take longer to merge than they save
MIN_SAVED_BYTES = 64 << 20  # of a layer's cache. For less, L2 serves shared prefixes as fast as another kernel would


def place_fields(places: HeadPlaces) -> dict[str, Any]:
    return {name: place or 0 for name, place in places._asdict().items()}


class CudaPagedOps:
    """What the kinds of attention share. A subclass loads `ROTARY` with its own kernels."""

    def __init__(
        self, launcher: Launcher, block_bytes: int, split_policy: SplitPolicy, max_rows: int, max_query_tokens: int
    ) -> None:
        self._launcher, self._block_bytes, self.split_policy = launcher, block_bytes, split_policy
        self._max_items, self._max_query_tokens = max_rows + split_policy.items, max_query_tokens

    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        self._launcher.kernel(ROTARY, "rotary")(
            (len(out),),
            len(rope.frequencies),
            tokens=plan.tokens,
            frequencies=rope.frequencies,
            long_frequencies=rope.long_frequencies,
            out=out,
            amplitude=rope.amplitude,
            dynamic_factor=rope.dynamic_factor,
            original_length=rope.original_length,
        )

    def _cache_fields(self, cache: Array, plan: StepPlan) -> dict[str, Any]:
        """The kernels' arguments for finding blocks. Raises for a cache or a step that they would overrun."""
        (block_stride, byte_stride), items, tokens = cache.strides, len(plan.decode_work), plan.max_query_tokens
        if cache.shape[1] != self._block_bytes or byte_stride != 1 or (cache.data.ptr | block_stride) % 16:
            raise TypeError(f"the cache must have rows of {self._block_bytes} contiguous bytes, aligned to 16")
        if items > self._max_items:
            raise ValueError(f"a step has {items} decode work items; there is room for {self._max_items}")
        if tokens > self._max_query_tokens:
            raise ValueError(f"a decoding sequence has {tokens} tokens; there is room for {self._max_query_tokens}")
        return {"cache": cache.data.ptr, "block_stride": block_stride, "blocks": plan.blocks}


class CudaAttentionOps(CudaPagedOps):
    def __init__(
        self, launcher: Launcher, shape: AttentionShape, arena: Arena, max_rows: int, max_query_tokens: int
    ) -> None:
        tiling.check_shape(shape, max_query_tokens)
        self._shape, self._stored_dim = shape, tiling.stored_dim(shape)
        self._heads: dict[str, Any] = place_fields(shape.places) | {"kv_heads": shape.kv_heads, "group": shape.group}

        self._decode_one, self._decode_several = (
            tiling.decode_tiling(
                shape,
                tokens,
                bytes_per_block=launcher.shared_bytes_per_block,
                bytes_per_sm=launcher.shared_bytes_per_multiprocessor,
            )
            for tokens in (1, max_query_tokens)
        )
        self._prefill = tiling.prefill_tiling(
            shape, launcher.target, bytes_per_sm=launcher.shared_bytes_per_multiprocessor
        )
        self._prepare, self._norms = tiling.prepare(shape), tiling.projection_norms(shape)
        self._shared = tiling.shared_tiling(shape, bytes_per_block=launcher.shared_bytes_per_block)
        variants = [ROTARY, self._prepare, self._norms, self._prefill.variant, self._shared.variant]
        for decode in self._decode_one, self._decode_several:
            variants += decode.variant, decode.after_sharing
        launcher.load(variants)

        # One wave of blocks, and no share smaller than the ring, which fills before the wait anyway.
        one = self._decode_one
        wave = one.resident * launcher.multiprocessors // (shape.kv_heads * one.row_tiles)
        block_bytes, shared_wave = tiling.block_bytes(shape), max(1, launcher.multiprocessors // shape.kv_heads)
        sharing = SharingPolicy(self._shared.rows // shape.group, shared_wave, MIN_SAVED_BYTES // block_bytes)
        policy = SplitPolicy(max(1, wave), ceil_div(one.ring_tokens, BLOCK_TOKENS), sharing)
        super().__init__(launcher, block_bytes, policy, max_rows, max_query_tokens)
        self._shared_records = arena.empty((sharing.records(max_rows), shape.heads, self._stored_dim + 8), np.float32)
        items = self._max_items
        self._partials = arena.empty((items, max_query_tokens * shape.heads, self._stored_dim + 8), np.float32)
        self._arrivals = arena.zeros((items, shape.kv_heads, self._decode_several.row_tiles), np.int32)

    def sum_squares(self, qkv: Array, *, out: Array) -> None:
        self._launcher.kernel(self._norms, "sum_squares")((len(qkv), 2), 256, qkv=qkv, squares=out, **self._heads)

    def normalize_projections(self, qkv: Array, squares: Array, norms: ProjectionNorms) -> None:
        self._launcher.kernel(self._norms, "normalize_projections")(
            (len(qkv), 2),
            256,
            qkv=qkv,
            squares=squares,
            q_gamma=norms.q_weight,
            k_gamma=norms.k_weight,
            q_width=norms.q_width,
            k_width=norms.k_width,
            eps=norms.eps,
            **self._heads,
        )

    def write_cache(
        self, kv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan
    ) -> None:
        layer = self._layer(kv, attention, rotary, cache, plan, None) | place_fields(self._shape.kv_places)
        if len(plan.prefill_work):
            self._write("prepare_prefill", layer, plan.prefill_work, PREFILL_TILE)
        if len(plan.decode_work):
            self._write("prepare_decode", layer, plan.decode_work, plan.max_query_tokens)

    def attend(
        self, qkv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        layer = self._layer(qkv, attention, rotary, cache, plan, out)
        # Decode comes last: it reads the cache before its wait, which is safe only because the prefill
        # kernel lets it start after the cache write has ended.
        if len(plan.prefill_work):
            self._attend_prefill(layer, plan.prefill_work)
        if shared := None if attention.window else plan.shared:
            self._attend_shared(layer, shared, plan)
        if len(plan.decode_work):
            self._attend_decode(layer, shared, plan)

    def _layer(
        self, qkv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan, out: Array
    ) -> dict[str, Any]:
        """The fields of the kernels' `Layer`."""
        norms = attention.norms
        return {
            "qkv": qkv,
            "out": out,
            **self._cache_fields(cache, plan),
            "rotary": rotary,
            "q_gamma": norms and norms.q_weight,
            "k_gamma": norms and norms.k_weight,
            "sinks": attention.sinks,
            "normed_kinds": 2 + norms.values if norms else 0,
            "gamma_offset": norms.centred if norms else 0,
            "eps": norms.eps if norms else 0,
            "scale": attention.scale * math.log2(math.e),
            "query_growth": self._shape.query_growth,
            "window": attention.window,
            **self._heads,
        }

    def _write(self, kernel: str, layer: dict[str, Any], work: Array, item_tokens: int) -> None:
        groups = ceil_div(min(item_tokens, len(layer["qkv"])), PREPARE_TOKENS)
        self._launcher.kernel(self._prepare, kernel)((len(work), groups), 256, work=work, **layer)

    def _attend_prefill(self, layer: dict[str, Any], work: Array) -> None:
        launcher, shape, (variant, shared_bytes, rows, threads) = self._launcher, self._shape, self._prefill
        if shape.writes_cache:
            self._write("prepare_prefill", layer, work, PREFILL_TILE)
        attend, pieces = launcher.kernel(variant, "attend_prefill"), len(work) * PREFILL_TILE // rows
        if not launcher.target.hopper:
            attend((shape.heads, pieces), threads, shared_bytes=shared_bytes, work=work, **layer)
            return
        padded = shape.head_dim < self._stored_dim  # then the kernel reads its queries without a map
        attend(
            (min(launcher.multiprocessors, shape.heads * pieces),),
            threads,
            shared_bytes=shared_bytes,
            queries=b"" if padded else token_map(layer["qkv"], rows=rows, slabs=shape.head_dim // SLAB_WIDTH),
            work=work,
            items=len(work),
            **layer,
        )

    def _attend_shared(self, layer: dict[str, Any], shared: SharedPrefixes, plan: StepPlan) -> None:
        self._launcher.kernel(self._shared.variant, "attend_shared")(
            (self._shape.kv_heads, self.split_policy.sharing.wave),
            self._shared.threads,
            shared_bytes=self._shared.shared_bytes,
            work=shared.work,
            members=shared.members,
            prefixes=shared.prefixes,
            decode_work=plan.decode_work,
            records=self._shared_records,
            items=len(shared.work),
            query_tokens=plan.max_query_tokens,
            **layer,
        )

    def _attend_decode(self, layer: dict[str, Any], shared: SharedPrefixes | None, plan: StepPlan) -> None:
        decode = self._decode_one if plan.max_query_tokens == 1 else self._decode_several
        pieces = min(max(self.split_policy.items // len(plan.decode_work), 1), MAX_PIECES)
        self._launcher.kernel(decode.after_sharing if shared else decode.variant, "attend_decode")(
            (self._shape.kv_heads * decode.row_tiles, len(plan.decode_work) * pieces),
            128,
            shared_bytes=decode.shared_bytes,
            work=plan.decode_work,
            prefixes=shared and shared.prefixes,
            shared_records=self._shared_records,
            partials=self._partials,
            arrivals=self._arrivals,
            pieces=pieces,
            **layer,
        )
