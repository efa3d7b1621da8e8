"""TMA descriptors (CUDA's tensor maps): how Hopper's copy engine cuts a contiguous matrix into boxes.

A row is cut into slabs of 128 bytes, and the rows into equal parts: experts, and their gates and ups. A
box is `slabs` slabs of `rows` rows, the same rows from each of `box_parts` parts. A map lists its four
dimensions in the order that a box has in shared memory, fastest first.
"""

from __future__ import annotations

from functools import lru_cache

from tmcy.backend.gpu.slabs import SLAB_ROW_BYTES
from tmcy.backend.layouts import Array
from tmcy.runtime.launch import encode_tensor_map


def tile_map(matrix: Array, *, rows: int, slabs: int, parts: int, box_parts: int) -> bytes:
    """Swizzled tiles: (place in the slab, row, part, slab)."""
    return _encode(matrix.data.ptr, len(matrix) // parts, _row_bytes(matrix), rows, slabs, parts, box_parts, True)


def run_map(matrix: Array, *, rows: int, slabs: int, parts: int, box_parts: int) -> bytes:
    """Each row's bytes as they lie: (place in the slab, slab, row, part)."""
    return _encode(matrix.data.ptr, len(matrix) // parts, _row_bytes(matrix), rows, slabs, parts, box_parts, False)


def paired_map(matrix: Array, *, rows: int) -> bytes:
    """Swizzled tiles of one slab, where eight gates precede their ups: (place in the row, row, part, eight rows)."""
    row_bytes, outputs = _row_bytes(matrix), len(matrix) // 2
    shape, strides = [row_bytes // 8, 8, 2, outputs // 8], [row_bytes, outputs * row_bytes, 8 * row_bytes]
    return encode_tensor_map(matrix.data.ptr, shape, strides, [SLAB_ROW_BYTES // 8, 8, 2, rows // 16], True)


def token_map(x: Array, *, rows: int, slabs: int) -> bytes:
    """Swizzled tiles of activations, for kernels that ignore the rows after the last token.

    The copy engine reads rows faster than it makes up missing ones. So the map runs on past the tokens,
    for as long as their allocation does.
    """
    memory, row_bytes = x.data.mem, _row_bytes(x)
    allocated = (memory.ptr + memory.size - x.data.ptr) // row_bytes
    return _encode(x.data.ptr, max(len(x), min(len(x) + rows, allocated)), row_bytes, rows, slabs, 1, 1, True)


def _row_bytes(matrix: Array) -> int:
    row_bytes = matrix.shape[1] * matrix.itemsize
    if not matrix.flags.c_contiguous or row_bytes % SLAB_ROW_BYTES:
        raise TypeError(f"a {matrix.dtype} matrix of shape {matrix.shape} and strides {matrix.strides} has no tiles")
    return row_bytes


@lru_cache(maxsize=16384)
def _encode(
    address: int, height: int, row_bytes: int, rows: int, slabs: int, parts: int, box_parts: int, swizzled: bool
) -> bytes:
    # Each is (size, stride in bytes, size of the box).
    row, part = (height, row_bytes, rows // box_parts), (parts, row_bytes * height, box_parts)
    slab = (row_bytes // SLAB_ROW_BYTES, SLAB_ROW_BYTES, slabs)
    shape, strides, box = zip(*((row, part, slab) if swizzled else (slab, row, part)), strict=True)
    words = SLAB_ROW_BYTES // 8
    return encode_tensor_map(address, [words, *shape], list(strides), [words, *box], swizzled)
