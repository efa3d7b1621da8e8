"""Tensor maps: how Hopper's copy engine cuts a row-major matrix into tiles."""

from __future__ import annotations

from functools import lru_cache

from tmcy.backend.gpu.variants import SLAB_ROW_BYTES
from tmcy.backend.layouts import Array
from tmcy.runtime.launch import encode_tensor_map


def tensor_map(
    matrix: Array, *, rows: int, slabs: int, slab_bytes: int = SLAB_ROW_BYTES, parts: int = 1, box_parts: int = 1
) -> bytes:
    """A map whose box is `rows` rows by `slabs` slabs of a contiguous matrix. Slabs of 128 bytes are swizzled.

    Its dimensions, fastest first, are (place in the slab, row, part, slab), which is the order of a
    tile in shared memory. Parts are equal runs of rows: experts, and their gates and ups. A box takes
    the same rows from each of `box_parts` parts.
    """
    row_bytes = matrix.shape[1] * matrix.itemsize
    if not matrix.flags.c_contiguous or row_bytes % slab_bytes:
        raise TypeError(f"a {matrix.dtype} matrix of shape {matrix.shape} and strides {matrix.strides} has no tiles")
    return _encode(matrix.data.ptr, len(matrix) // parts, row_bytes, rows, slabs, slab_bytes, parts, box_parts)


@lru_cache(maxsize=16384)
def _encode(
    address: int, height: int, row_bytes: int, rows: int, slabs: int, slab_bytes: int, parts: int, box_parts: int
) -> bytes:
    return encode_tensor_map(
        address,
        [slab_bytes // 8, height, parts, row_bytes // slab_bytes],
        [row_bytes, row_bytes * height, slab_bytes],
        [slab_bytes // 8, rows // box_parts, box_parts, slabs],
        slab_bytes == SLAB_ROW_BYTES,
    )
