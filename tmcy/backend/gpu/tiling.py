"""How a product is cut into blocks. The choice depends on sizes only, so it is the same in every run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import count, product
from typing import NamedTuple

from tmcy.backend.gpu.kernel_format import STRIP, KernelFormat
from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES, SLAB_ROW_BYTES, SLAB_WIDTH
from tmcy.backend.rounding import ceil_div, round_up

HOPPER_BLOCK_MS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
MAX_STAGES = 16
MAX_CLUSTER = 8
MEMORY_BYTES_PER_US = 3.1e6
SHARED_BYTES = 222 * 1024  # of an SM, less what three blocks' barriers and the system take
SM_GROUPS = {132: (8, 16, 16, 16, 16, 16, 18, 18)}  # by a card's SMs; the rest take only clusters of one or two


class GemmProblem(NamedTuple):
    """`m` tokens times a matrix of `n` outputs and `k` inputs, for each of `experts` experts that have tokens."""

    m: int
    n: int
    k: int
    format: KernelFormat
    experts: int = 0  # 0 for a dense product


class Tiling(NamedTuple):
    """A thread block computes `block_m` tokens by `block_n` outputs. The kernels explain the other fields."""

    format: KernelFormat
    block_m: int
    block_n: int
    slabs: int
    stages: int
    splits: int = 1
    sharers: int = 1
    segments: int = 0  # of a batch-invariant product; 0 for any other
    band_warps: int = 0  # of the portable kernel; 0 for Hopper's
    band_strips: int = 1

    @property
    def stage_bytes(self) -> int:
        weights = self.slabs * self.block_n // STRIP * self.format.record_bytes // 2
        return round_up(weights, 1024) + self.slabs * self.block_m * SLAB_ROW_BYTES

    @property
    def threads(self) -> int:
        if self.band_warps:
            return 2 * self.block_n * self.band_warps // self.band_strips
        return 2 * self.block_n + 64

    @property
    def blocks_by_registers(self) -> int:
        """How many blocks an SM's registers can hold without spills: sums, fragments and the rest."""
        if self.band_warps:
            many_sums = self.band_strips * self.block_m >= 128
            resident_threads = 256 if many_sums else 512 if self.block_m > 16 else 768
            return resident_threads // self.threads
        sums = self.block_m if self.format.bits == 8 else self.block_m // 2
        registers = sums + (52 if self.format.bits == 16 else 64)
        warps = 4 * (512 // round_up(registers, 8))  # each of four schedulers has 512 registers a lane
        return max(1, min(warps // (self.threads // 32), 3))

    @property
    def tile_sums(self) -> int:
        """The floats of a tile of partial sums."""
        return self.block_m * (self.block_n + 4)

    def shared_bytes(self) -> int:
        """The ring's memory, which ends up holding the partial sums."""
        partials = max(1, self.band_warps) * self.tile_sums * 4
        return ALIGNMENT_BYTES + max(self.stages * self.stage_bytes, partials)


def covering(tiles: tuple[int, ...], tokens: int) -> int:
    return next((tile for tile in tiles if tile >= tokens), tiles[-1])


def hopper_block_ms(format: KernelFormat) -> tuple[int, ...]:
    """FP8 needs two sets of sums."""
    return tuple(tile for tile in HOPPER_BLOCK_MS if tile <= 128 or format.bits != 8)


def candidates(problem: GemmProblem) -> Iterator[Tiling]:
    """Tilings whose rings take a whole SM's shared memory, a half or a third."""
    tiles = hopper_block_ms(problem.format)
    block_ms = {covering(tiles, ceil_div(problem.m, cuts)) for cuts in ((1,) if problem.experts else (1, 2, 4))}
    block_ms = {tile for tile in block_ms if tile >= min(problem.m, 64)}
    depths = (2, 1) if problem.format.bits == 16 else (4, 2)
    for block_m, block_n, neighbours in product(sorted(block_ms), (64, 128), (1, 2, 3)):
        budget = SHARED_BYTES // neighbours - ALIGNMENT_BYTES
        rings = [
            Tiling(problem.format, block_m, block_n, slabs, stages=3) for slabs in depths if slabs < 4 or block_m <= 64
        ]
        ring = next((ring for ring in rings if ring.shared_bytes() <= budget), None)  # the longest rows that fit
        if ring is None or neighbours > ring.blocks_by_registers:
            continue
        steps = ceil_div(problem.k, ring.slabs * SLAB_WIDTH)
        for splits, sharers in product((1, 2, 3, 4, 6, 8), (1, 2, 4) if block_m >= 32 else (1,)):
            if splits <= steps and splits * sharers <= MAX_CLUSTER:
                stages = min(budget // ring.stage_bytes, MAX_STAGES, ceil_div(steps, splits))
                yield ring._replace(stages=stages, splits=splits, sharers=sharers)


class Costs(NamedTuple):
    """The terms of `estimate`, in microseconds unless they are shares. `bench/tilings.py` fits them."""

    l2: float = 0.28  # a megabyte through L2
    flop: float = 0.039  # a million of them on one SM
    weight_16: float = 2.4  # handling a million weights on one SM, by format
    weight_8: float = 33.0
    weight_4: float = 24.0
    refill: float = 2.8  # one round of the ring
    step: float = 0.19
    serial: float = 3.5  # how much slower a warpgroup works with nothing to overlap
    wave: float = 0.74
    block: float = 0.1
    split: float = 0.7  # having splits at all
    each_split: float = 0.038
    sharing: float = 0.13
    tile: float = 3.2  # the epilogue of 64 × 128 outputs
    split_tile: float = 5.9
    whole_sm: float = 0.15  # leaving no room for the next kernel to start
    short_rows: float = 0.06  # the share of bandwidth lost by reading 128 bytes of a row at a time
    short_tiles: float = 0.015  # and by tiles of 64 rows
    imbalance: float = 0.13  # the share lost while SMs stand idle
    token_cuts: float = 0.4  # the share lost when several tiles of tokens wait for the same 16-bit weights
    few_registers: float = 0.3  # and when 256 tokens' sums leave too few to overlap the expanding


COSTS = Costs()
EXPERT_COSTS = Costs(
    l2=0.17,
    flop=0.042,
    weight_16=2.7,
    weight_8=32.0,
    weight_4=25.0,
    refill=3.8,
    step=0.49,
    serial=4.1,
    wave=0.86,
    block=0.084,
    split=0.58,
    each_split=0.038,
    sharing=0.13,
    tile=3.6,
    split_tile=4.9,
    whole_sm=0.16,
    short_rows=0.081,
    short_tiles=0.012,
    imbalance=0.15,
)


def has_expert_costs(problem: GemmProblem) -> bool:
    """In decoding, experts' rings cannot fill ahead, so latency counts for more. That is fitted for 16 bits alone."""
    return problem.experts > 0 and problem.format.bits == 16 and problem.m <= 64


def room(multiprocessors: int, cluster: int, each: int) -> int:
    """How many blocks fit at once, `each` to an SM. A cluster lies within one group of SMs, which strands some."""
    if cluster <= 2:
        return multiprocessors * each
    groups = SM_GROUPS.get(multiprocessors) or (16,) * max(1, multiprocessors // 16)
    return sum(group * each // cluster for group in groups) * cluster


def estimate(problem: GemmProblem, tiling: Tiling, multiprocessors: int, costs: Costs = COSTS) -> float:
    """A score to rank tilings by: a soft maximum of what bounds the main loop, plus what surrounds it."""
    bits, experts, cluster = problem.format.bits, max(problem.experts, 1), tiling.splits * tiling.sharers
    row_groups = ceil_div(problem.n, tiling.block_n * tiling.sharers)
    blocks = experts * ceil_div(problem.m, tiling.block_m) * row_groups * cluster
    loads = count(ceil_div(blocks, multiprocessors))  # blocks on the busiest SM
    load = next(each for each in loads if room(multiprocessors, cluster, each) >= blocks)
    resident = min(SHARED_BYTES // tiling.shared_bytes(), tiling.blocks_by_registers)
    waves = ceil_div(blocks, room(multiprocessors, cluster, resident))
    steps = ceil_div(ceil_div(problem.k, tiling.slabs * SLAB_WIDTH), tiling.splits)
    depth = steps * tiling.slabs * SLAB_WIDTH
    handling = costs.weight_16 if bits == 16 else costs.weight_8 if bits == 8 else costs.weight_4
    per_weight = (2 * tiling.block_m * costs.flop + handling) / 1e6
    waste = costs.short_rows * (tiling.slabs * bits == 16 and bits > 4) + costs.short_tiles * (tiling.block_n == 64)

    bounds = (
        experts * problem.n * problem.k * bits / 8 / MEMORY_BYTES_PER_US * (1 + waste),
        blocks * depth * (tiling.block_n * bits / 8 + 2 * tiling.block_m / tiling.sharers) * costs.l2 / 1e6,
        load * depth * tiling.block_n * per_weight,
        waves * steps / tiling.stages * costs.refill,
        waves * (steps * costs.step + depth * 64 * per_weight * costs.serial),
    )
    loss = costs.imbalance * (1 - blocks / load / multiprocessors)
    loss += costs.token_cuts * (bits == 16 and tiling.block_m < problem.m < 256)
    loss += costs.few_registers * (bits == 4 and tiling.block_m * tiling.block_n == 256 * 128)
    loop = sum(bound**4 for bound in bounds) ** 0.25 * (1 + loss)
    meeting = (
        costs.split * (tiling.splits > 1) + costs.each_split * tiling.splits + costs.sharing * (tiling.sharers > 1)
    )
    epilogue = tiling.block_m * tiling.block_n / 8192 * (costs.split_tile if tiling.splits > 1 else costs.tile)
    return loop + waves * (costs.wave + meeting) + load * (costs.block + epilogue) + costs.whole_sm * (resident == 1)


@cache
def hopper_tiling(problem: GemmProblem, multiprocessors: int) -> Tiling:
    costs = EXPERT_COSTS if has_expert_costs(problem) else COSTS
    return min(candidates(problem), key=lambda tiling: estimate(problem, tiling, multiprocessors, costs))
