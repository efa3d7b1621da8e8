"""The variants of cuda/attention/ for a shape, and the memory that they take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tmcy.backend.attention import AttentionShape
from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES, SLAB_WIDTH
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE
from tmcy.backend.rounding import ceil_div

ROTARY = Variant.of("attention/rotary.cu")
MAX_HEAD_DIM = 512
MAX_QUERY_TOKENS = 16
MMA_ROWS = 16
DECODE_RINGS = {  # by a slice's width and the KV bits: the ring's stages, and the thread blocks to an SM
    (128, 16): (3, 2),
    (64, 16): (4, 3),
    (128, 8): (3, 3),
    (64, 8): (4, 3),
    (128, 4): (4, 3),
    (64, 4): (4, 3),
}
RESERVED_BYTES = 1024  # of an SM's shared memory, by the driver for each thread block


class DecodeTiling(NamedTuple):
    variant: Variant
    shared_bytes: int
    resident: int  # thread blocks to an SM
    ring_tokens: int
    row_tiles: int  # thread blocks to a KV head of a work item
    after_sharing: Variant  # for a step with shared prefixes


class PrefillTiling(NamedTuple):
    variant: Variant
    shared_bytes: int
    rows: int  # queries to a thread block
    threads: int = 256


def check_shape(shape: AttentionShape, max_query_tokens: int) -> None:
    if shape.head_dim % 16 or shape.head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {shape.head_dim}; the GPU backend needs a multiple of 16, up to {MAX_HEAD_DIM}")
    if shape.rotary_dim % 16:
        raise ValueError(
            f"partial_rotary_factor turns {shape.rotary_dim} dimensions; the GPU backend needs a multiple of 16"
        )
    if max_query_tokens > MAX_QUERY_TOKENS:
        raise ValueError(
            f"a decoding sequence would have {max_query_tokens} tokens; "
            f"the GPU backend takes at most {MAX_QUERY_TOKENS}"
        )


def stored_dim(shape: AttentionShape) -> int:
    """A head's width in the cache: the next power of two, and at least a slab."""
    return max(SLAB_WIDTH, 1 << (shape.head_dim - 1).bit_length())


def block_bytes(shape: AttentionShape) -> int:
    return shape.kv_heads * _pair_bytes(shape, stored_dim(shape))


def projection_norms(shape: AttentionShape) -> Variant:
    return Variant.of("attention/projection_norms.cu", BFLOAT16=int(shape.dtype != np.float16), HEAD_DIM=shape.head_dim)


def prepare(shape: AttentionShape) -> Variant:
    return _variant("prepare.cu", shape)


def decode_tiling(shape: AttentionShape, max_tokens: int, *, bytes_per_block: int, bytes_per_sm: int) -> DecodeTiling:
    """The limits are the card's, on shared memory."""
    width = stored_dim(shape)
    stages, resident = DECODE_RINGS[_slice_dim(shape), shape.kv_bits]
    stage_bytes = _pair_bytes(shape, _slice_dim(shape))
    cell_bytes = width * shape.kv_bits // 8 + 16
    other_bytes = MMA_ROWS * width * 2 + max_tokens * 2 * cell_bytes + ALIGNMENT_BYTES
    stages = min(stages, (bytes_per_block - other_bytes) // stage_bytes)

    def fitting(stages: int, extra_bytes: int = 0) -> int:
        return min(resident, bytes_per_sm // (stages * stage_bytes + other_bytes + extra_bytes + RESERVED_BYTES))

    if shape.kv_bits == 16 and stages > 2 and fitting(stages) == 1 < fitting(stages - 1):
        stages -= 1  # two shorter rings keep more bytes on their way than one
    if stages < 1:
        raise ValueError(f"head_dim is {shape.head_dim}; this GPU has too little shared memory for it")
    # A thread block with twice the rows reads the cache half as often, if it has the registers and the memory for them.
    rows, query_bytes, products = max_tokens * shape.group, MMA_ROWS * width * 2, 1
    has_room = shape.kv_bits == 16 and width <= 128 and stages > 2 and fitting(stages, query_bytes) == resident
    if max_tokens > 1 and rows > MMA_ROWS and has_room:
        products, other_bytes = 2, other_bytes + query_bytes
    row_tiles = ceil_div(rows, products * MMA_ROWS)
    macros = {"STAGES": stages, "BLOCKS_PER_SM": resident, "MAX_TOKENS": max_tokens, "ROW_TILES": row_tiles}
    macros |= {
        "PRODUCTS": products,
        "WRITES_CACHE": shape.writes_cache,
        "BIDIRECTIONAL": shape.bidirectional and max_tokens > 1,
    }
    alone, sharing = (_variant("decode.cu", shape, SHARING=flag, **macros) for flag in (0, 1))
    ring_tokens = stages * BLOCK_TOKENS * _slice_dim(shape) // width
    return DecodeTiling(alone, stages * stage_bytes + other_bytes, fitting(stages), ring_tokens, row_tiles, sharing)


def shared_tiling(shape: AttentionShape, *, bytes_per_block: int) -> PrefillTiling:
    width, stage_bytes = stored_dim(shape), _pair_bytes(shape, _slice_dim(shape))
    rows = PREFILL_TILE * _slice_dim(shape) // width
    other_bytes = rows * width * 2 + ALIGNMENT_BYTES
    stages = min(4, (bytes_per_block - other_bytes) // stage_bytes)
    return PrefillTiling(_variant("shared.cu", shape, STAGES=stages), stages * stage_bytes + other_bytes, rows)


def prefill_tiling(shape: AttentionShape, target: Target, *, bytes_per_sm: int) -> PrefillTiling:
    return hopper_prefill(shape) if target.hopper else _portable_prefill(shape, bytes_per_sm)


def hopper_prefill(shape: AttentionShape, *, invariant: bool = False) -> PrefillTiling:
    """An `invariant` kernel adds up a score in decoding's order, so its warpgroups do not split that sum."""
    width = stored_dim(shape)
    rows, keys, query_stages, cache_stages = {512: (64, 64, 1, 1), 256: (128, 64, 1, 2)}.get(width, (128, 128, 2, 2))
    macros = {"JOB_ROWS": rows, "TILE_KEYS": keys, "QUERY_STAGES": query_stages, "CACHE_STAGES": cache_stages}
    splits_scores = width == 512 and not invariant
    tile_bytes, exchange_bytes = (query_stages * rows + 2 * cache_stages * keys) * width * 2, 2 * rows * keys * 4
    variant = _variant("prefill_hopper.cu", shape, SPLIT_SCORES=splits_scores, **macros)
    return PrefillTiling(variant, tile_bytes + splits_scores * exchange_bytes + ALIGNMENT_BYTES, rows, 384)


def _portable_prefill(shape: AttentionShape, bytes_per_sm: int) -> PrefillTiling:
    """Warps take 32 queries where they can. A block of only four such warps halves its tiles if two then fit an SM."""
    width = stored_dim(shape)
    slices = width // _slice_dim(shape)
    rows, warp_rows = PREFILL_TILE // slices, 2 * MMA_ROWS if slices == 1 and shape.kv_bits == 16 else MMA_ROWS

    def shared_bytes(keys: int) -> int:
        return (
            2 * slices * keys * _pair_bytes(shape, width // slices) // BLOCK_TOKENS + rows * width * 2 + ALIGNMENT_BYTES
        )

    def fitting(keys: int) -> int:
        return bytes_per_sm // (shared_bytes(keys) + RESERVED_BYTES)

    keys = BLOCK_TOKENS // slices
    if warp_rows > MMA_ROWS and fitting(keys) == 1 < fitting(keys // 2):
        keys //= 2
    variant = _variant("prefill_portable.cu", shape, WARP_ROWS=warp_rows, TILE_KEYS=keys)
    return PrefillTiling(variant, shared_bytes(keys), rows, PREFILL_TILE // warp_rows * 32)


def _slice_dim(shape: AttentionShape) -> int:
    return min(128, stored_dim(shape))


def _pair_bytes(shape: AttentionShape, width: int) -> int:
    """A block's keys and values in one head of that width. Codes come with a float16 scale and zero for each token."""
    return 2 * BLOCK_TOKENS * (width * shape.kv_bits // 8 + (4 if shape.kv_bits < 16 else 0))


def _variant(source: str, shape: AttentionShape, **macros: int) -> Variant:
    return Variant.of(
        f"attention/{source}",
        BFLOAT16=int(shape.dtype != np.float16),
        FLOAT16_OPERANDS=int(shape.kv_bits < 16),
        HEAD_DIM=shape.head_dim,
        STORED_DIM=stored_dim(shape),
        ROTARY_DIM=shape.rotary_dim,
        KV_BITS=shape.kv_bits,
        GATED=int(shape.places.gate is not None),
        QUERY_GROWTH_PERIOD=shape.query_growth_period if shape.query_growth else 0,
        **macros,
    )
