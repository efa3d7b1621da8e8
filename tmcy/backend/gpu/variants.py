"""The specialisations of cuda/ that the backend uses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.encoding import Encoding
from tmcy.backend.interface import ModelShape

if TYPE_CHECKING:
    from tmcy.backend.gpu.tiling import Tiling

SLAB_WIDTH = 64  # cuda/common/copy.cuh explains slabs
SLAB_ROW_BYTES = 128
ALIGNMENT_BYTES = 1024  # spare dynamic shared memory, with which a kernel aligns its tiles

ARRAYS = Variant.of("arrays.cu")
RULES = Variant.of("sampling/rules.cu")
SAMPLE = Variant.of("sampling/sample.cu")
LOGPROBS = Variant.of("sampling/logprobs.cu")


def _typed(source: str, dtype: np.dtype, **macros: int) -> Variant:
    return Variant.of(source, BFLOAT16=int(dtype != np.float16), **macros)


def rowwise(dtype: np.dtype) -> Variant:
    return _typed("rowwise.cu", dtype)


def experts(shape: ModelShape) -> Variant:
    return _typed("experts.cu", shape.dtype, EXPERTS=shape.experts, CHOSEN=shape.experts_per_token)


def packing(dtype: np.dtype, encoding: Encoding) -> Variant:
    return _typed("gemm/packing.cu", dtype, GROUP=encoding.group)


def gemm(target: Target, dtype: np.dtype, tiling: Tiling) -> Variant:
    macros = {"TOKENS": tiling.tokens, "ROWS": tiling.rows, "SLABS": tiling.slabs}
    macros |= {"WEIGHT_BITS": tiling.encoding.bits, "GROUP": tiling.encoding.group}
    if target.hopper:
        return _typed("gemm/hopper.cu", dtype, BLOCKS_PER_SM=tiling.blocks_by_registers, **macros)
    return _typed("gemm/portable.cu", dtype, STAGES=tiling.stages, **macros)
