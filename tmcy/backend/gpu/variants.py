"""The specialisations of cuda/ that the backend uses."""

from __future__ import annotations

import numpy as np

from tmcy.backend.gpu.compiler import Target, Variant

SLAB_WIDTH = 64  # cuda/common/copy.cuh explains slabs
SLAB_ROW_BYTES = 128
ALIGNMENT_BYTES = 1024  # spare dynamic shared memory, with which a kernel aligns its tiles

HEAD_DIMS = (64, 128)
PORTABLE_GEMM_STAGES = 4

ARRAYS = Variant.of("arrays.cu")
RULES = Variant.of("sampling/rules.cu")
SAMPLE = Variant.of("sampling/sample.cu")
LOGPROBS = Variant.of("sampling/logprobs.cu")


def _typed(source: str, dtype: np.dtype, **macros: int) -> Variant:
    return Variant.of(source, BFLOAT16=int(dtype != np.float16), **macros)


def rowwise(dtype: np.dtype) -> Variant:
    return _typed("rowwise.cu", dtype)


def gemm(target: Target, dtype: np.dtype, tokens: int, rows: int, slabs: int) -> Variant:
    if target.hopper:
        return _typed("gemm/hopper.cu", dtype, TOKENS=tokens, ROWS=rows, SLABS=slabs)
    return _typed("gemm/portable.cu", dtype, TOKENS=tokens, ROWS=rows, SLABS=slabs, STAGES=PORTABLE_GEMM_STAGES)


def decode(dtype: np.dtype, head_dim: int, stages: int) -> Variant:
    return _typed("attention/decode.cu", dtype, HEAD_DIM=head_dim, STAGES=stages)


def prepare(dtype: np.dtype, head_dim: int) -> Variant:
    return _typed("attention/prepare.cu", dtype, HEAD_DIM=head_dim)


def prefill(target: Target, dtype: np.dtype, head_dim: int, stages: int) -> Variant:
    if target.hopper:
        return _typed("attention/prefill_hopper.cu", dtype, HEAD_DIM=head_dim, STAGES=stages)
    return _typed("attention/prefill_portable.cu", dtype, HEAD_DIM=head_dim)
