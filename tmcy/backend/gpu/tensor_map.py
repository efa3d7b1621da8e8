"""Tensor maps: how Hopper's copy engine cuts a row-major matrix into swizzled tiles."""

from __future__ import annotations

from functools import lru_cache

from tmcy.backend.gpu.variants import SLAB_ROW_BYTES, SLAB_WIDTH
from tmcy.backend.layouts import Array
from tmcy.runtime.launch import encode_tensor_map


def tensor_map(matrix: Array, *, rows: int, slabs: int, halves: int = 1) -> bytes:
    """A map whose box is `rows` rows by `slabs` slabs of a contiguous 16-bit matrix.

    Its dimensions, fastest first, are (column in slab, row, half, slab), which is the order of a tile
    in shared memory. With two `halves`, a box takes half its rows from the top half of the matrix
    and the matching rows from the bottom half: gates, and their ups.
    """
    if matrix.itemsize != 2 or not matrix.flags.c_contiguous or matrix.shape[1] % SLAB_WIDTH:
        raise TypeError(f"a {matrix.dtype} matrix of shape {matrix.shape} and strides {matrix.strides} has no tiles")
    return _encode(matrix.data.ptr, *matrix.shape, rows, slabs, halves)


@lru_cache(maxsize=16384)
def _encode(address: int, height: int, width: int, rows: int, slabs: int, halves: int) -> bytes:
    return encode_tensor_map(
        address,
        [SLAB_WIDTH, height // halves, halves, width // SLAB_WIDTH],
        [2 * width, 2 * width * (height // halves), SLAB_ROW_BYTES],
        [SLAB_WIDTH, rows // halves, halves, slabs],
    )
