"""What quantised numbers stand for. This backend keeps that, in float32, in place of the codes."""

from __future__ import annotations

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from tmcy.backend.quantized import (
    FP8_BLOCK,
    Fp4,
    Fp4Source,
    Fp8,
    Fp8Source,
    Int4,
    Int4Source,
    Nibbles,
    Quantized,
    Source,
)

_E4M3_MAX = 448


def decode(source: Source, inputs: int) -> np.ndarray:
    """The values of a checkpoint's codes, with the inputs in their natural order."""
    if isinstance(source, Int4Source):
        return _int4_values(source, inputs)
    if isinstance(source, Fp8Source):
        rows, columns = np.indices(source.codes.shape, sparse=True)
        scales = source.scales.astype(np.float32)[rows // source.block[0], columns // source.block[1]]
        return source.codes.view(float8_e4m3fn).astype(np.float32) * scales
    return _fp4_values(source)


def dequantize(source: Source | np.ndarray, out: Quantized) -> np.ndarray:
    """The rows that `source` gives `out`. A plain matrix is rounded to its format."""
    if not isinstance(source, np.ndarray):
        return decode(source, out.shape[1])
    if isinstance(out.format, Fp4):
        return _round_to_fp4(source, out.format, scale_dtype=out.arrays[1].dtype)
    if isinstance(out.format, Int4):
        return _round_to_int4(source, out.format, scale_dtype=out.arrays[1].dtype)
    return _round_to_fp8(source, out.format)


def round_cells(cells: np.ndarray, bits: int) -> np.ndarray:
    """Keys or values [..., head_dim] as a cache of that many bits gives them back."""
    if bits == 16:
        return cells
    low, top = cells.min(axis=-1, keepdims=True), np.float32(2**bits - 1)
    zero = low.astype(np.float16).astype(np.float32)
    scale = ((cells.max(axis=-1, keepdims=True) - low) / top).astype(np.float16).astype(np.float32)
    return np.where(scale == 0, 0, np.rint((cells - zero) / scale).clip(0, top)) * scale + zero


def _unpack(nibbles: Nibbles, shape: tuple[int, int]) -> np.ndarray:
    positions = np.arange(shape[nibbles.axis])
    shifts = np.expand_dims(4 * np.array(nibbles.places, np.int32)[positions % 8], 1 - nibbles.axis)
    return (nibbles.words + np.int32(nibbles.offset)).take(positions // 8, nibbles.axis) >> shifts & 15


def _int4_values(source: Int4Source, inputs: int) -> np.ndarray:
    groups = np.arange(inputs) // source.group
    if source.order is not None:
        groups = groups[np.argsort(source.order)]
    zeros = 8 if source.zeros is None else _unpack(source.zeros, source.scales.shape)[:, groups]
    codes = _unpack(source.codes, (len(source.scales), inputs))
    return (codes - zeros).astype(np.float32) * source.scales.astype(np.float32)[:, groups]


def _tiles(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """[tile row, rows, tile column, columns], with short tiles filled up with zeros."""
    padded = np.pad(matrix.astype(np.float32), [(0, -len(matrix) % rows), (0, -matrix.shape[1] % columns)])
    return padded.reshape(len(padded) // rows, rows, -1, columns)


def _untiled(tiles: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return tiles.reshape(len(tiles) * tiles.shape[1], -1)[: shape[0], : shape[1]]


def _round_to_int4(matrix: np.ndarray, format: Int4, scale_dtype: np.dtype) -> np.ndarray:
    groups = _tiles(matrix, 1, format.group)
    low, high = groups.min(axis=3, keepdims=True, initial=0), groups.max(axis=3, keepdims=True, initial=0)
    scale = ((high - low) / 15).astype(scale_dtype).astype(np.float32)
    scale[scale == 0] = 1
    zero = np.rint(-low / scale).clip(0, 15)
    return _untiled(((np.rint(groups / scale) + zero).clip(0, 15) - zero) * scale, matrix.shape)


def _fp4_values(source: Fp4Source) -> np.ndarray:
    if source.tensor_scale is None:
        scales = np.ldexp(np.float32(1), source.scales.astype(np.int32) - 127)
    else:
        scales, factor = source.scales.view(float8_e4m3fn).astype(np.float32), source.tensor_scale.astype(np.float32)
        scales = scales / factor if source.divides else scales * factor
    codes = np.stack([source.codes & 15, source.codes >> 4], axis=-1).reshape(*scales.shape, -1)
    return (codes.view(float4_e2m1fn).astype(np.float32) * scales[..., None]).reshape(len(codes), -1)


def _round_to_fp4(matrix: np.ndarray, format: Fp4, scale_dtype: np.dtype) -> np.ndarray:
    groups = _tiles(matrix, 1, format.group)
    largest = np.abs(groups).max(axis=3, keepdims=True)
    if format.group == 32:
        scale = np.ldexp(np.float32(largest > 0), np.frexp(largest)[1] - 3)
    else:
        scale = (largest / 6).astype(scale_dtype).astype(np.float32)
    scale = np.maximum(scale, np.float32(2**-24))
    return _untiled((groups / scale).clip(-6, 6).astype(float4_e2m1fn).astype(np.float32) * scale, matrix.shape)


def _round_to_fp8(matrix: np.ndarray, format: Fp8) -> np.ndarray:
    blocks = _tiles(matrix, format.rows, FP8_BLOCK)
    scale = np.abs(blocks).max(axis=(1, 3), keepdims=True) / _E4M3_MAX
    scale[scale == 0] = 1
    codes = (blocks / scale).clip(-_E4M3_MAX, _E4M3_MAX).astype(float8_e4m3fn)
    return _untiled(codes.astype(np.float32) * scale, matrix.shape)
