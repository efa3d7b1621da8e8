"""The variants of cuda/latent/ for a shape, and the memory that they take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import BLOCK_TOKENS

PRODUCT_COLUMNS = 64


class ProductTiling(NamedTuple):
    variant: Variant
    shared_bytes: int


class LatentTiling(NamedTuple):
    """`absorb` carries queries into the latent space, and `emit` carries outputs out of it."""

    prepare: Variant
    absorb: ProductTiling
    emit: ProductTiling
    attend: Variant
    rows: int  # to a thread block of `attend`
    shared_bytes: int

    @property
    def variants(self) -> list[Variant]:
        return [self.prepare, self.absorb.variant, self.emit.variant, self.attend]


def block_bytes(shape: LatentShape) -> int:
    return BLOCK_TOKENS * shape.cell_dim * 2


def latent_tiling(shape: LatentShape, target: Target) -> LatentTiling:
    """Raises ValueError, naming the size, for a shape without kernels."""
    for name, size, allowed in (
        ("kv_lora_rank", shape.latent_dim, (512,)),
        ("qk_rope_head_dim", shape.rotary_dim, (64,)),
        ("qk_nope_head_dim", shape.key_dim, (64, 128, 192, 256)),
        ("v_head_dim", shape.value_dim, (64, 128, 192, 256)),
    ):
        if size not in allowed:
            raise ValueError(f"{name} is {size}; the GPU backend has kernels for {', '.join(map(str, allowed))}")

    def variant(source: str, **macros: int) -> Variant:
        return Variant.of(f"latent/{source}", BFLOAT16=int(shape.dtype != np.float16), **macros)

    def product(depth: int, *, inputs_down: bool) -> ProductTiling:
        shared_bytes = depth * PRODUCT_COLUMNS * 2 + ALIGNMENT_BYTES
        return ProductTiling(variant("head_product.cu", DEPTH=depth, INPUTS_DOWN=inputs_down), shared_bytes)

    source, size, tiles, exchange_bytes = (
        ("attend_hopper.cu", 64, 3, 128 * 72) if target.hopper else ("attend_portable.cu", 32, 2, 256 * 64)
    )
    return LatentTiling(
        prepare=variant("prepare.cu"),
        absorb=product(shape.key_dim, inputs_down=True),
        emit=product(shape.latent_dim, inputs_down=False),
        attend=variant(source, JOB_ROWS=size, STEP_KEYS=size),
        rows=size,
        shared_bytes=tiles * size * shape.cell_dim * 2 + exchange_bytes + ALIGNMENT_BYTES,
    )
