"""What a layer keeps between steps. Layers declare it, and the engine finds the memory."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.layouts import Array


@dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values, in blocks of `BLOCK_TOKENS` positions.

    Attributes:
        block_bytes: what one block takes in this layer, on this rank. A multiple of 16.
        window: a token sees this many positions, its own included; 0 for all. Older blocks are freed.
    """

    block_bytes: int
    window: int = 0


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A state that a layer carries from token to token. `tmcy.runtime.cache.groups.RecurrentGroup` says how it moves.

    Attributes:
        block_bytes: what one state takes in this layer, on this rank. A multiple of 16.
    """

    block_bytes: int


CacheSpec = PagedCacheSpec | RecurrentCacheSpec


@dataclass(frozen=True)
class LayerCache:
    """The memory that the engine gives a layer.

    Attributes:
        group: the layer's cache group, which picks its `StepPlan`.
        blocks: uint8 [blocks, block_bytes]. A row is contiguous, but rows may lie further apart than their size.
    """

    group: int
    blocks: Array
