"""How cuda/gemm/portable.cu cuts a product into blocks, by the product's sizes and the card's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES, SLAB_WIDTH
from tmcy.backend.gpu.tiling import GemmProblem, Tiling, covering
from tmcy.backend.rounding import ceil_div

PORTABLE_BLOCK_MS = (8, 16, 32, 64)
BLOCK_BYTES = 98 * 1024  # the shared memory that every supported card has for a block, less its static part
RESERVED_BYTES = 2048  # of an SM's, for each block: that static part and the driver's
SPLIT_BLOCKS = 3  # a product with splits has at most this many blocks for each SM
MAX_TILE_SUMS = 64 * (128 + 4)  # `tile_sums` of the largest candidate


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of each


def _tiles(problem: GemmProblem, tiling: Tiling) -> int:
    return max(1, problem.experts) * ceil_div(problem.m, tiling.block_m) * ceil_div(problem.n, tiling.block_n)


def candidates(problem: GemmProblem, card: Card) -> Iterator[Tiling]:
    """Blocks of up to eight warps, whose rings leave room for a second block if an SM has two to run."""
    format, block_m = problem.format, covering(PORTABLE_BLOCK_MS, problem.m)
    for block_n in (32, 64) if format.bits == 16 and block_m < 64 else (32, 64, 128):
        band_strips = 2 if format.bits == 4 and block_m >= 32 and block_n >= 64 else 1
        band_warps = 2 if band_strips == 2 else 128 // block_n
        slabs = max(band_warps, 1 if format.bits == 16 else 2) * (2 if format.bits == 4 and block_m <= 16 else 1)
        tiling = Tiling(format, block_m, block_n, slabs, 0, band_warps=band_warps, band_strips=band_strips)
        for splits in (1,) if problem.experts else (1, 2, 3, 4, 6, 8):
            load = ceil_div(_tiles(problem, tiling) * splits, card.multiprocessors)
            budget = min(BLOCK_BYTES, card.shared_bytes // min(load, 2) - RESERVED_BYTES) - ALIGNMENT_BYTES
            stages = min(max(budget // tiling.stage_bytes, 2), 3 if format.bits == 4 else 4)
            if splits == 1 or load <= SPLIT_BLOCKS and splits * slabs * SLAB_WIDTH <= problem.k:
                yield tiling._replace(stages=stages, splits=splits)


class Costs(NamedTuple):
    """The terms of `estimate`, in microseconds. `bench/tilings.py` fits them."""

    weight_16: float = 30.0  # copying and expanding a million weights on one SM, by format
    weight_8: float = 24.0
    weight_4: float = 15.0
    product: float = 0.56  # multiplying them by one token
    input: float = 12.0  # copying a million inputs
    step: float = 0.24
    refill: float = 1.0  # one round of the ring
    wave: float = 1.0
    split: float = 0.89  # having splits at all
    split_tile: float = 0.17  # gathering 1,024 sums from one of them
    tile: float = 0.29  # the epilogue of 1,024 outputs
    memory: float = 60.0  # an SM's share of reading a megabyte


COSTS = Costs()


def estimate(problem: GemmProblem, tiling: Tiling, card: Card, costs: Costs = COSTS) -> float:
    """A score to rank tilings by: a soft maximum of what bounds the main loop, plus what surrounds it."""
    bits, tile = problem.format.bits, tiling.block_m * tiling.block_n / 1024
    load = ceil_div(_tiles(problem, tiling) * tiling.splits, card.multiprocessors)  # blocks on the busiest SM
    steps = ceil_div(ceil_div(problem.k, tiling.slabs * SLAB_WIDTH), tiling.splits)
    resident = min(card.shared_bytes // (tiling.shared_bytes() + RESERVED_BYTES), tiling.blocks_by_registers)
    waves = ceil_div(load, resident)
    handling = costs.weight_16 if bits == 16 else costs.weight_8 if bits == 8 else costs.weight_4
    per_input = tiling.block_n * (handling + tiling.block_m * costs.product) + tiling.block_m * costs.input
    bounds = (
        max(1, problem.experts) * problem.n * problem.k * bits / 8e6 * costs.memory / card.multiprocessors,
        load * steps * tiling.slabs * SLAB_WIDTH * per_input / 1e6,
        waves * steps * (costs.step + costs.refill / (tiling.stages - 1)),
    )
    meeting = (tiling.splits > 1) * (costs.split + tiling.splits * tile * costs.split_tile)
    return sum(bound**4 for bound in bounds) ** 0.25 + meeting + waves * costs.wave + load * tile * costs.tile


@cache
def portable_tiling(problem: GemmProblem, card: Card) -> Tiling:
    return min(candidates(problem, card), key=lambda tiling: estimate(problem, tiling, card))
