"""Which products cuda/gemm/persistent.cu takes, and how it cuts them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tmcy.backend.gpu.slabs import ALIGNMENT_BYTES, SLAB_ROW_BYTES
from tmcy.backend.gpu.tiling import covering
from tmcy.backend.model_ops import Activation
from tmcy.backend.rounding import ceil_div

BLOCK_MS = (128, 160, 192, 224, 256)
BLOCK_N = 128
SHARED_BYTES = 224 * 1024
GATING_TOKENS = range(97, 1 << 30)
LOGITS_TOKENS = range(129, 257)  # above these, cuBLASLt is faster
MIN_BUSY_SHARE = 0.7  # of the SMs, over all rounds
OVERHEAD_TOKENS = 64  # a tile takes as long as this many more tokens would


class PersistentTiling(NamedTuple):
    """Each of `clusters` pairs of blocks takes tiles of `block_m` tokens in turn. Logits have no `activation`."""

    block_m: int
    activation: Activation | None
    clusters: int
    invariant: bool = False

    @property
    def block_n(self) -> int:
        return BLOCK_N

    @property
    def threads(self) -> int:
        return 2 * BLOCK_N + 64

    @property
    def stages(self) -> int:
        return (SHARED_BYTES - self._output_bytes) // self._stage_bytes

    @property
    def shared_bytes(self) -> int:
        return ALIGNMENT_BYTES + self.stages * self._stage_bytes + self._output_bytes

    @property
    def _stage_bytes(self) -> int:
        return (BLOCK_N + self.block_m) * SLAB_ROW_BYTES

    @property
    def _output_bytes(self) -> int:
        return 0 if self.activation is None else self.block_m * SLAB_ROW_BYTES


@cache
def persistent_tiling(
    tokens: int, rows: int, activation: Activation | None, multiprocessors: int
) -> PersistentTiling | None:
    """The tiling that ends soonest, or None where another kernel is as fast.

    Tokens that fit one tile get one, so that the weights are read once. If each block then has a single tile, staying
    gains nothing over hopper.cu.
    """
    if tokens not in (LOGITS_TOKENS if activation is None else GATING_TOKENS):
        return None
    clusters, decoding = multiprocessors // 2, tokens <= BLOCK_MS[-1]

    def tiles(block_m: int) -> int:
        return ceil_div(rows, 2 * BLOCK_N) * ceil_div(tokens, block_m)

    def duration(block_m: int) -> int:
        return ceil_div(tiles(block_m), clusters) * (block_m + OVERHEAD_TOKENS)

    block_m = covering(BLOCK_MS, tokens) if decoding else min(BLOCK_MS, key=duration)
    rounds = ceil_div(tiles(block_m), clusters)
    if (decoding and rounds == 1) or tiles(block_m) < MIN_BUSY_SHARE * rounds * clusters:
        return None
    return PersistentTiling(block_m, activation, ceil_div(tiles(block_m), rounds))
