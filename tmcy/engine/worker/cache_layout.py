"""How the layers' caches share one pool of memory."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tmcy.backend.interface import Arena
from tmcy.backend.layouts import BLOCK_TOKENS, Array
from tmcy.backend.rounding import ceil_div
from tmcy.core.cache_spec import CacheSpec, LayerCache, PagedCacheSpec
from tmcy.runtime.cache.groups import CacheGroup, RecurrentGroup, WindowGroup

_TYPICAL_LENGTH = 4096
_WASTE_FOR_FEWER_GROUPS = 1.1


class CacheLayout:
    """Divides the layers into cache groups whose blocks all have one size.

    The pool is [lanes, blocks, lane bytes], so that one layer's blocks lie close together. A group is
    layers of one spec that fill a block: each takes a lane, or a part of one. With layers of a single
    kind there is one group, with a lane for each layer. With 10 full layers and 50 windowed ones there
    are 10 lanes and six groups, and a block that a window has passed can serve any of them.

    Attributes:
        groups: in the order of `LayerCache.group`.
        recurrent: the indices of the recurrent groups.
        full_group: the index of a group of attention without a window, or -1.
        block_bytes: of one block of the pool.
        window: the most positions that a token sees in any attention layer, or 0 for all.
    """

    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self._lanes, self._lane_bytes = _choose_block(Counter(specs))
        self.block_bytes = self._lanes * self._lane_bytes
        self.groups: list[CacheGroup] = []
        self._places: list[tuple[int, int, slice]] = []  # each layer's group, lane and bytes in that lane
        filling: dict[CacheSpec, tuple[int, int]] = {}
        for spec in specs:
            per_lane = self._lane_bytes // spec.block_bytes
            group, used = filling.get(spec, (0, self._lanes * per_lane))
            if used == self._lanes * per_lane:
                group, used = len(self.groups), 0
                self.groups.append(_group_for(spec))
            filling[spec] = group, used + 1
            start = used % per_lane * spec.block_bytes
            self._places.append((group, used // per_lane, slice(start, start + spec.block_bytes)))
        self.recurrent = [i for i, group in enumerate(self.groups) if isinstance(group, RecurrentGroup)]
        self.full_group = next((i for i, group in enumerate(self.groups) if type(group) is CacheGroup), -1)
        windows = [spec.window for spec in specs if isinstance(spec, PagedCacheSpec)]
        self.window = max(windows) if windows and all(windows) else 0

    def allocate(self, arena: Arena, blocks: int) -> tuple[Array, list[LayerCache]]:
        """A new pool, and each layer's view of it."""
        pool = arena.empty((self._lanes, blocks, self._lane_bytes), np.uint8)
        return pool, [LayerCache(group, pool[lane, :, part]) for group, lane, part in self._places]

    def longest_sequence(self, blocks: int, limit: int) -> int:
        """The greatest length, up to `limit`, that a pool of that many blocks can bring to its end."""

        def peak(length: int) -> int:
            return sum(group.peak(length, BLOCK_TOKENS) for group in self.groups)

        return bisect_right(range(1, limit + 1), blocks, key=peak)


def _group_for(spec: CacheSpec) -> CacheGroup:
    if not isinstance(spec, PagedCacheSpec):
        return RecurrentGroup()
    return WindowGroup(spec.window) if spec.window else CacheGroup()


def _choose_block(layers: Counter[CacheSpec]) -> tuple[int, int]:
    """The lanes and their size that give the fewest groups, of those that waste little of a typical sequence."""
    largest = max(spec.block_bytes for spec in layers)
    sizes = {ceil_div(largest, spec.block_bytes) * spec.block_bytes for spec in layers}
    sizes |= {max(largest, count * spec.block_bytes) for spec, count in layers.items()}
    peaks = {spec: _group_for(spec).peak(_TYPICAL_LENGTH, 1) for spec in layers}
    options = []
    for lane_bytes in sizes:
        for lanes in range(1, max(layers.values()) + 1):
            groups = {spec: ceil_div(count, lane_bytes // spec.block_bytes * lanes) for spec, count in layers.items()}
            nbytes = lanes * lane_bytes * sum(count * peaks[spec] for spec, count in groups.items())
            options.append((sum(groups.values()), nbytes, lane_bytes, lanes))
    least = min(nbytes for _, nbytes, _, _ in options)
    _, _, lane_bytes, lanes = min(option for option in options if option[1] <= least * _WASTE_FOR_FEWER_GROUPS)
    return lanes, lane_bytes
