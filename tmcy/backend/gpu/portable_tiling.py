"""How cuda/gemm/portable.cu cuts a product into blocks, by the product's sizes and the card's."""

from __future__ import annotations

from functools import cache

from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES, SLAB_WIDTH
from tmcy.backend.gpu.tiling import GemmProblem, Tiling, covering
from tmcy.backend.rounding import ceil_div

PORTABLE_BLOCK_MS = (8, 16, 32, 64)
RING_BYTES = 98 * 1024  # what every supported card has for a block, less its static memory
SPLIT_BLOCKS = 4  # a product with splits has at most this many blocks for each SM
MAX_TILE_SUMS = 64 * 132


@cache
def portable_tiling(problem: GemmProblem, multiprocessors: int) -> Tiling:
    format, block_m = problem.format, covering(PORTABLE_BLOCK_MS, problem.m)
    block_n = 32 if block_m <= 16 and format.bits == 16 else 64 if block_m <= 16 or format.bits == 16 else 128
    tiles = max(1, problem.experts) * ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n)
    tiling = Tiling(format, block_m, block_n, 4 if block_m <= 16 else 2, stages=0, band_warps=128 // block_n)
    steps = ceil_div(problem.k, tiling.slabs * SLAB_WIDTH)
    splits = 1 if problem.experts or block_n == 32 else max(1, min(2 * multiprocessors // tiles, steps // 4))
    return tiling._replace(splits=splits, stages=min(4, (RING_BYTES - ALIGNMENT_BYTES) // tiling.stage_bytes))
