"""The variants of cuda/attention/invariant/ for a shape, and the memory that they take."""

from __future__ import annotations

from typing import NamedTuple

from tmcy.backend.attention import AttentionShape
from tmcy.backend.gpu import attention_tiling
from tmcy.backend.gpu.attention_tiling import MMA_ROWS, PrefillTiling
from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE

SHORTEST_SEGMENT = 512
DECODE_THREADS = 128


class InvariantTiling(NamedTuple):
    """Prefill and decode take tiles of the same keys."""

    prepare: Variant
    prefill: PrefillTiling
    decode: Variant
    decode_bytes: int  # of shared memory
    result_floats: int  # what a decoding thread block leaves for the merge


def invariant_tiling(shape: AttentionShape, target: Target) -> InvariantTiling:
    width, common = attention_tiling.stored_dim(shape), dict(attention_tiling.prepare(shape).macros, INVARIANT=1)
    if target.hopper:
        default = attention_tiling.hopper_prefill(shape, invariant=True)
        macros = common | dict(default.variant.macros)
        keys = macros["TILE_KEYS"]
        prefill = default._replace(variant=Variant.of("attention/invariant/prefill_hopper.cu", **macros))
    else:
        slices = max(1, width // 128)
        keys, rows = BLOCK_TOKENS // slices, PREFILL_TILE // slices
        variant = Variant.of("attention/invariant/prefill_portable.cu", TILE_KEYS=keys, **common)
        prefill = PrefillTiling(variant, (4 * keys + rows) * width * 2 + ALIGNMENT_BYTES, rows)
    kind = {"TILE_KEYS": keys, "WRITES_CACHE": shape.writes_cache, "BIDIRECTIONAL": shape.bidirectional}
    return InvariantTiling(
        Variant.of("attention/prepare.cu", **common),
        prefill,
        Variant.of("attention/invariant/decode.cu", **kind, **common),
        (3 * keys + MMA_ROWS) * width * 2 + MMA_ROWS * keys * 4 + ALIGNMENT_BYTES,
        MMA_ROWS * width + 4 * DECODE_THREADS,
    )
