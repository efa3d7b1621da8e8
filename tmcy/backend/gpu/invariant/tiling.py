"""The tilings of a product that all sum in one order. cuda/gemm/segments.cuh describes it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.portable_tiling import PORTABLE_BLOCK_MS
from tmcy.backend.gpu.slabs import SLAB_WIDTH
from tmcy.backend.gpu.tiling import MAX_CLUSTER, GemmProblem, Tiling, candidates, covering, estimate
from tmcy.backend.rounding import ceil_div

GRAIN = 4 * SLAB_WIDTH  # segments start on multiples of this many inputs
TYPICAL_TOKENS = (8, 32, 128, 256)  # for which a matrix's segments are chosen
LONG_TOKENS = 2048  # from here on, the SMs that clusters of four strand count for more than the L2 reads that they save


def invariant_candidates(problem: GemmProblem, segments: int) -> Iterator[Tiling]:
    for tiling in candidates(problem):
        if tiling.splits in (1, segments) and (tiling.sharers <= 2 or problem.m < LONG_TOKENS):
            yield tiling._replace(segments=segments)


@cache
def best_tiling(problem: GemmProblem, segments: int, multiprocessors: int) -> Tiling:
    return min(invariant_candidates(problem, segments), key=lambda tiling: estimate(problem, tiling, multiprocessors))


@cache
def segment_count(n: int, k: int, format: KernelFormat, multiprocessors: int) -> int:
    """What suits decoding best. Each segment costs prefill a little, so more of them must gain 1% each."""

    def cost(segments: int) -> float:
        problems = [GemmProblem(m, n, k, format) for m in TYPICAL_TOKENS]
        times = (estimate(each, best_tiling(each, segments, multiprocessors), multiprocessors) for each in problems)
        return sum(times) * (1 + segments / 100)

    return min(range(1, min(MAX_CLUSTER, ceil_div(k, GRAIN)) + 1), key=cost)


def hopper_tiling(problem: GemmProblem, multiprocessors: int) -> Tiling:
    """Experts are many enough to fill the GPU with one segment each."""
    segments = 1 if problem.experts else segment_count(problem.n, problem.k, problem.format, multiprocessors)
    return best_tiling(problem, segments, multiprocessors)


def portable_tiling(problem: GemmProblem, multiprocessors: int) -> Tiling:
    """Tall tiles, where there are enough of them for the GPU, read much less from L2. Their rings fit in 99 KB."""
    block_m = covering(PORTABLE_BLOCK_MS, problem.m)
    tall_tiles = ceil_div(problem.m, block_m) * ceil_div(problem.n, 128)
    if problem.m > 64 and tall_tiles >= multiprocessors:
        return Tiling(problem.format, block_m, block_n=128, slabs=2, stages=2, segments=1, band_warps=2)
    return Tiling(problem.format, block_m, block_n=32, slabs=2, stages=4, segments=1, band_warps=2)
