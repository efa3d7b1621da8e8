"""The specialisations of cuda/ that the backend uses."""

from __future__ import annotations

from functools import cache

import numpy as np

from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.persistent_tiling import PersistentTiling
from tmcy.backend.gpu.tiling import Tiling
from tmcy.backend.model_ops import Activation, Routing

ARRAYS = Variant.of("arrays.cu")
POSITIONS = Variant.of("sampling/positions.cu")
RULES = Variant.of("sampling/rules.cu")
SAMPLE = Variant.of("sampling/sample.cu")
LOGPROBS = Variant.of("sampling/logprobs.cu")


def _typed(source: str, dtype: np.dtype, **macros: int) -> Variant:
    return Variant.of(source, BFLOAT16=int(dtype != np.float16), **macros)


def rowwise(dtype: np.dtype) -> Variant:
    return _typed("rowwise.cu", dtype)


def drafts(dtype: np.dtype) -> Variant:
    return _typed("drafts.cu", dtype)


def lora(dtype: np.dtype) -> Variant:
    return _typed("lora.cu", dtype)


def pooling(dtype: np.dtype) -> Variant:
    return _typed("pooling.cu", dtype)


def experts(dtype: np.dtype, routing: Routing) -> Variant:
    choice = {"SIGMOID": routing.sigmoid, "GROUPS": routing.groups, "TOP_GROUPS": routing.top_groups}
    return _typed("experts.cu", dtype, EXPERTS=routing.experts, CHOSEN=routing.top_k, **choice)


def packing(dtype: np.dtype, format: KernelFormat) -> Variant:
    return _typed("gemm/packing.cu", dtype, GROUP=format.group, FLOAT_CODES=format.floats)


def gemm(target: Target, dtype: np.dtype, tiling: Tiling, activation: Activation = Activation.SILU) -> Variant:
    macros = {"BLOCK_M": tiling.block_m, "BLOCK_N": tiling.block_n, "SLABS": tiling.slabs, "ACTIVATION": activation}
    macros |= {"WEIGHT_BITS": tiling.format.bits, "GROUP": tiling.format.group, "FLOAT_CODES": tiling.format.floats}
    macros |= {"INVARIANT": tiling.segments > 0, "BLOCK_SEGMENTS": tiling.segments // tiling.splits}
    macros |= {"BLOCKS_PER_SM": tiling.blocks_by_registers}
    if target.hopper:
        return _typed("gemm/hopper.cu", dtype, ADDENDS=0, **macros)
    return _typed(
        "gemm/portable.cu",
        dtype,
        ADDENDS=1,
        STAGES=tiling.stages,
        BAND_WARPS=tiling.band_warps,
        BAND_STRIPS=tiling.band_strips,
        **macros,
    )


def persistent_gemm(dtype: np.dtype, tiling: PersistentTiling) -> Variant:
    gating = {"GATING": tiling.activation is not None, "ACTIVATION": tiling.activation or 0}
    sizes = {"BLOCK_M": tiling.block_m, "STAGES": tiling.stages}
    return _typed("gemm/persistent.cu", dtype, INVARIANT=tiling.invariant, **sizes, **gating)


@cache
def with_addend(variant: Variant) -> Variant:
    """The variant of Hopper's GEMM that also takes an addend. Any other variant is returned as it is."""
    macros = dict(variant.macros)
    return Variant.of(variant.source, **macros | {"ADDENDS": 1}) if "ADDENDS" in macros else variant
