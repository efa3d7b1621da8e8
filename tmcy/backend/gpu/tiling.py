"""How a product is cut into blocks. The choice depends on sizes only, so it is the same in every run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from tmcy.backend.gpu.encoding import STRIP, Encoding
from tmcy.backend.gpu.variants import ALIGNMENT_BYTES, SLAB_ROW_BYTES, SLAB_WIDTH

HOPPER_TOKEN_TILES = (8, 16, 32, 64, 96, 128, 192, 256)
PORTABLE_TOKEN_TILES = (16, 32, 64)
MAX_STAGES = 16
MAX_CLUSTER = 8
SHARED_BYTES = 222 * 1024  # of an SM, less what three blocks' barriers and the system take


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


class Product(NamedTuple):
    """`tokens` times a matrix of `height` by `depth`, for each of `experts` experts that have tokens."""

    tokens: int
    height: int
    depth: int
    encoding: Encoding
    experts: int = 0  # 0 for a dense product


class Tiling(NamedTuple):
    """One launch of a GEMM kernel; cuda/gemm/hopper.cu explains the fields."""

    encoding: Encoding
    tokens: int
    rows: int
    slabs: int
    stages: int
    splits: int = 1
    sharers: int = 1

    @property
    def stage_bytes(self) -> int:
        weights = self.slabs * self.rows // STRIP * self.encoding.record_bytes // 2
        return _ceil(weights, 1024) * 1024 + self.slabs * self.tokens * SLAB_ROW_BYTES

    @property
    def threads(self) -> int:
        return 2 * self.rows + 64

    @property
    def blocks_by_registers(self) -> int:
        """How many blocks an SM's registers can hold without spills: sums, fragments and the rest."""
        sums = self.tokens if self.encoding.bits == 8 else self.tokens // 2
        registers = sums + (52 if self.encoding.bits == 16 else 72)
        warps = 4 * (512 // (_ceil(registers, 8) * 8))  # each of four schedulers has 512 registers a lane
        return max(1, min(warps // (self.threads // 32), 3))

    def shared_bytes(self, partial_tiles: int = 1) -> int:
        """The ring's memory, which ends up holding that many tiles of partial sums and three spare rows."""
        partials = (partial_tiles * self.tokens + 3) * (self.rows + 4) * 4
        return ALIGNMENT_BYTES + max(self.stages * self.stage_bytes, partials)


def covering(tiles: tuple[int, ...], tokens: int) -> int:
    return next((tile for tile in tiles if tile >= tokens), tiles[-1])


def hopper_token_tiles(encoding: Encoding) -> tuple[int, ...]:
    """FP8 needs two sets of sums."""
    return tuple(tile for tile in HOPPER_TOKEN_TILES if tile <= 128 or encoding.bits != 8)


@cache
def portable_tiling(work: Product) -> Tiling:
    return Tiling(work.encoding, covering(PORTABLE_TOKEN_TILES, work.tokens), rows=32, slabs=2, stages=4)


def candidates(work: Product) -> Iterator[Tiling]:
    """Tilings whose rings take a whole SM's shared memory, a half or a third."""
    tiles = hopper_token_tiles(work.encoding)
    token_tiles = {covering(tiles, _ceil(work.tokens, cuts)) for cuts in ((1,) if work.experts else (1, 2, 4))}
    token_tiles = {tile for tile in token_tiles if tile >= min(work.tokens, 64)}
    depths = (2, 1) if work.encoding.bits == 16 else (4, 2)
    for tokens, rows, neighbours in product(sorted(token_tiles), (64, 128), (1, 2, 3)):
        budget = SHARED_BYTES // neighbours - ALIGNMENT_BYTES
        rings = [Tiling(work.encoding, tokens, rows, slabs, stages=3) for slabs in depths if slabs < 4 or tokens <= 64]
        ring = next((ring for ring in rings if ring.shared_bytes() <= budget), None)  # the longest rows that fit
        if ring is None or neighbours > ring.blocks_by_registers:
            continue
        steps = _ceil(work.depth, ring.slabs * SLAB_WIDTH)
        for splits, sharers in product((1, 2, 3, 4, 6, 8), (1, 2, 4) if tokens >= 32 else (1,)):
            if splits <= steps and splits * sharers <= MAX_CLUSTER:
                stages = min(budget // ring.stage_bytes, MAX_STAGES, _ceil(steps, splits))
                yield ring._replace(stages=stages, splits=splits, sharers=sharers)


def estimate(work: Product, tiling: Tiling, multiprocessors: int) -> float:
    """Microseconds. The constants are fitted to whole layers timed on an H100."""
    token_tiles = max(work.experts, 1) * _ceil(work.tokens, tiling.tokens)
    cluster = tiling.splits * tiling.sharers
    blocks = token_tiles * _ceil(work.height, tiling.rows * tiling.sharers) * cluster
    load = _ceil(blocks, multiprocessors - (0 if cluster <= 2 else 12 if cluster <= 6 else 20))  # clusters strand SMs
    waves = _ceil(load, min(SHARED_BYTES // tiling.shared_bytes(), tiling.blocks_by_registers))
    steps = _ceil(_ceil(work.depth, tiling.slabs * SLAB_WIDTH), tiling.splits)
    depth, weight_bytes = steps * tiling.slabs * SLAB_WIDTH, work.encoding.bits / 8
    per_weight = 2 * tiling.tokens / 6.5e6 + (5e-6 if work.encoding.bits < 16 else 0)

    bounds = (
        max(work.experts, 1) * work.height * work.depth * weight_bytes / 3.1e6,
        blocks * depth * (tiling.rows * weight_bytes + 2 * tiling.tokens / tiling.sharers) / 6.6e6,
        load * depth * tiling.rows * per_weight,
        waves * steps / tiling.stages * 1.15,
        waves * steps * 0.2,
    )
    starts = waves * (1.7 + 0.76 * (tiling.splits > 1) + 0.23 * (tiling.sharers > 1))
    epilogues = load * tiling.tokens * tiling.rows / 8192 * (1.7 if tiling.splits > 1 else 2.4)
    return sum(bound**4 for bound in bounds) ** 0.25 + starts + epilogues


@cache
def hopper_tiling(work: Product, multiprocessors: int) -> Tiling:
    return min(candidates(work), key=lambda tiling: estimate(work, tiling, multiprocessors))
