"""How a product with few tokens is cut into blocks. The rules depend on sizes only."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from tmcy.backend.gpu.variants import ALIGNMENT_BYTES, PORTABLE_GEMM_STAGES, SLAB_ROW_BYTES, SLAB_WIDTH

HOPPER_TOKEN_TILES = (8, 16, 32, 64, 96, 128, 192, 256)
PORTABLE_TOKEN_TILES = (16, 32, 64)
MAX_STAGES = 16
MAX_SPLITS = 8
HALF_AN_SM = 108 * 1024  # of shared memory: two such blocks fit, so one kernel can start under another
WHOLE_SM = 216 * 1024


@dataclass(frozen=True)
class Tiling:
    """One launch of a GEMM kernel; cuda/gemm/hopper.cu explains the fields."""

    tokens: int
    rows: int
    slabs: int
    stages: int
    splits: int = 1
    sharers: int = 1

    @property
    def stage_bytes(self) -> int:
        return self.slabs * (self.rows + self.tokens) * SLAB_ROW_BYTES

    def shared_bytes(self, partial_tiles: int) -> int:
        """The ring's memory, which ends up holding that many tiles of partial sums."""
        return ALIGNMENT_BYTES + max(self.stages * self.stage_bytes, (partial_tiles * self.tokens + 3) * (self.rows + 4) * 4)


def _covering(tiles: tuple[int, ...], tokens: int) -> int:
    return next((tile for tile in tiles if tile >= tokens), tiles[-1])


@cache
def portable_tiling(tokens: int) -> Tiling:
    tile = _covering(PORTABLE_TOKEN_TILES, tokens)
    return Tiling(tile, rows=32, slabs=2 if tile <= 32 else 1, stages=PORTABLE_GEMM_STAGES)


@cache
def hopper_tiling(tokens: int, height: int, depth: int, multiprocessors: int) -> Tiling:
    """For `tokens` times a weight matrix of `height` rows and `depth` columns."""
    tile = _covering(HOPPER_TOKEN_TILES, tokens)
    rows = 64 if tile <= 64 else 128
    slabs = 2 if tile <= 32 else 1
    steps = -(-depth // (slabs * SLAB_WIDTH))
    splits = max(1, min((3 * multiprocessors // (2 if tile <= 64 else 4)) // -(-height // rows), MAX_SPLITS, steps // 2))
    budget = HALF_AN_SM if tile <= 64 else WHOLE_SM
    stages = min(budget // (slabs * (rows + tile) * SLAB_ROW_BYTES), MAX_STAGES, -(-steps // splits))
    return Tiling(tile, rows, slabs, stages, splits)
