"""How tensor parallelism divides a model. All ranks get the same sizes; zeros make up what does not divide."""

from __future__ import annotations

from tmcy.backend.rounding import ceil_div
from tmcy.checkpoint.tensors import Share


def share(size: int, rank: int, ranks: int, unit: int = 1) -> Share:
    """A rank's part of a dimension, in whole units."""
    if ranks == 1:
        return Share.whole(size)
    each = unit * ceil_div(size, unit * ranks)
    return Share(min(rank * each, size), min((rank + 1) * each, size), each)


def share_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[Share, Share]:
    """A rank's query heads and KV heads.

    With fewer KV heads than ranks, several ranks hold the same one and divide its queries. A
    padding head adds nothing, because its columns of the output projection are zero.
    """
    group, replicas = heads // kv_heads, ranks // kv_heads
    if replicas < 2:
        own = share(kv_heads, rank, ranks)
        return own.times(group), own
    kv_head, replica = divmod(rank, replicas)
    start, stop, size = share(group, replica, replicas)
    if kv_head >= kv_heads or start == stop:
        return Share(0, 0, size), Share(0, 0, 1)
    return Share(kv_head * group + start, kv_head * group + stop, size), Share(kv_head, kv_head + 1, 1)
