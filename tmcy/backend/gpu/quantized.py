"""Allocates quantised matrices, and launches cuda/gemm/packing.cu to fill and expand them.

`Quantized.arrays` is (codes, scales) for FP8, and (records,) or (records, order) for 4 bits. The records
have the model's dtype, as their scales do.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tmcy.backend.gpu import arrays, variants
from tmcy.backend.gpu.kernel_format import STRIP, UNIT, KernelFormat
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.backend.quantized import (
    Fp4,
    Fp4Source,
    Fp8,
    Fp8Source,
    Int4,
    Int4Source,
    Nibbles,
    Quantized,
    Source,
    WeightFormat,
)
from tmcy.backend.rounding import ceil_div, round_up

_NO_MATRIX, _NO_NIBBLES = (0,) * 4, (0,) * 7


def _layout(format: WeightFormat, shape: tuple[int, int], dtype: DTypeLike) -> list[tuple[tuple[int, ...], DTypeLike]]:
    outputs, inputs = shape
    units = ceil_div(inputs, UNIT)
    if isinstance(format, Fp8):
        # The two orders that cuBLASLt asks for.
        scales = (units, outputs) if format.rows == 1 else (ceil_div(outputs, format.rows), round_up(units, 4))
        return [((outputs, units * UNIT), np.uint8), (scales, np.float32)]
    records = ((outputs // (2 * STRIP), units * KernelFormat.of(format).record_bytes), dtype)  # two to a unit
    return [records, ((inputs,), np.int32)] if isinstance(format, Int4) and format.reordered else [records]


def allocate(format: WeightFormat, shape: tuple[int, int], dtype: DTypeLike, arena: Arena) -> Quantized:
    if shape[0] % 64 or shape[1] % 64:
        raise ValueError(f"a quantised matrix of shape {shape}: the GPU backend needs multiples of 64")
    return Quantized(format, shape, tuple(arena.empty(*part) for part in _layout(format, shape, dtype)))


def nbytes(format: WeightFormat, shape: tuple[int, int]) -> int:
    sizes = [math.prod(size) * np.dtype(dtype).itemsize for size, dtype in _layout(format, shape, np.float16)]
    return sum(round_up(size, 256) for size in sizes)


def format_of(weight: Array | Quantized) -> WeightFormat | None:
    return weight.format if isinstance(weight, Quantized) else None


def order_of(weight: Array | Quantized) -> Array | None:
    format = format_of(weight)
    return weight.arrays[1] if isinstance(format, Int4) and format.reordered else None


def scale_fields(weight: Array | Quantized) -> dict[str, Any]:
    """The fields of a kernel's Fp8Scales, which are blank for other formats."""
    format = format_of(weight)
    scales, shift, strides = None, 0, (0, 0)
    if isinstance(format, Fp8):
        scales, shift = weight.arrays[1], format.rows.bit_length() - 1
        strides = (1, scales.shape[1]) if format.rows == 1 else (scales.shape[1], 1)
    return {
        "weight_scales": scales,
        "scale_row_shift": shift,
        "scale_row_stride": strides[0],
        "scale_unit_stride": strides[1],
    }


def pack(launcher: Launcher, source: Source | Array, out: Quantized, first_row: int) -> None:
    formats: dict[type, type] = {Int4Source: Int4, Fp8Source: Fp8, Fp4Source: Fp4}
    if not isinstance(out.format, formats.get(type(source), object)):
        raise TypeError(f"{type(source).__name__} cannot be packed as {out.format}")
    height = len(
        source.scales
        if isinstance(source, Int4Source)
        else source.codes
        if isinstance(source, Fp8Source | Fp4Source)
        else source
    )
    if first_row % 64 or height % 64 or first_row + height > out.shape[0]:
        raise ValueError(f"{height} rows cannot be packed at row {first_row} of a matrix of shape {out.shape}")
    rows = range(first_row, first_row + height)
    if isinstance(out.format, Int4):
        _pack_int4(launcher, source, out, out.format, rows)
    elif isinstance(out.format, Fp8):
        _pack_fp8(launcher, source, out, out.format, rows)
    else:
        _pack_fp4(launcher, source, out, rows)


def expand(launcher: Launcher, weight: Quantized, out: Array) -> None:
    """Write the plain matrix, with its inputs in their stored order."""
    (outputs, inputs), format = weight.shape, KernelFormat.of(weight.format)
    if format.bits == 4:
        name, grid = "expand_records", (outputs // STRIP, ceil_div(inputs, 2 * UNIT))
    else:
        name, grid = "expand_fp8_matrix", (outputs, ceil_div(inputs, 128 * 16))
    kernel = launcher.kernel(variants.packing(out.dtype, format), name)
    kernel(grid, 128, codes=weight.arrays[0], out=out, depth=inputs, **scale_fields(weight))


def _pack_int4(launcher: Launcher, source: Int4Source | Array, out: Quantized, format: Int4, rows: range) -> None:
    records = out.arrays[0]
    fields: dict[str, Any]
    if isinstance(source, Int4Source):
        zeros = _nibbles(source.zeros) if source.zeros else _NO_NIBBLES
        fields = {
            "plain": _NO_MATRIX,
            "codes": _nibbles(source.codes),
            "zeros": zeros,
            "scales": _matrix(source.scales),
        }
        order, group = source.order, source.group
    else:
        fields = {"plain": _matrix(source), "codes": _NO_NIBBLES, "zeros": _NO_NIBBLES, "scales": _NO_MATRIX}
        order, group = None, format.group
    if (order is not None) != format.reordered:
        raise ValueError(f"a source {'without' if order is None else 'with'} an order cannot be packed as {format}")
    if order is not None:
        arrays.convert(launcher, order, out.arrays[1])
    launcher.kernel(variants.packing(records.dtype, KernelFormat.of(format)), "pack_int4")(
        (len(rows) // STRIP, ceil_div(out.shape[1], UNIT)),
        256,
        overlap=False,
        order=order,
        out=records[rows.start // (2 * STRIP) :],
        depth=out.shape[1],
        group=group,
        **fields,
    )


def _pack_fp4(launcher: Launcher, source: Fp4Source | Array, out: Quantized, rows: range) -> None:
    records = out.arrays[0]
    parts = source if isinstance(source, Fp4Source) else Fp4Source(source, None)
    launcher.kernel(variants.packing(records.dtype, KernelFormat.of(out.format)), "pack_fp4")(
        (len(rows) // STRIP, ceil_div(out.shape[1], UNIT)),
        256,
        overlap=False,
        values=_matrix(parts.codes),
        scales=_NO_MATRIX if parts.scales is None else _matrix(parts.scales),
        tensor_scale=_NO_MATRIX if parts.tensor_scale is None else _matrix(parts.tensor_scale),
        divides=parts.divides,
        out=records[rows.start // (2 * STRIP) :],
        depth=out.shape[1],
    )


def _pack_fp8(launcher: Launcher, source: Fp8Source | Array, out: Quantized, format: Fp8, rows: range) -> None:
    if rows.start % format.rows:
        raise ValueError(f"rows that share scales by {format.rows} cannot be packed at row {rows.start}")
    if isinstance(source, Fp8Source):
        values, scales, block = _matrix(source.codes), _matrix(source.scales), source.block
    else:
        values, scales, block = _matrix(source), _NO_MATRIX, (1, 1)
    launcher.kernel(variants.packing(np.dtype(ml_dtypes.bfloat16), KernelFormat.of(format)), "pack_fp8")(
        (ceil_div(len(rows), format.rows), ceil_div(out.shape[1], UNIT)),
        UNIT,
        overlap=False,
        values=values,
        scales=scales,
        out=out.arrays[0],
        block_rows=block[0],
        block_columns=block[1],
        first_row=rows.start,
        rows=len(rows),
        depth=out.shape[1],
        **scale_fields(out),
    )


def _matrix(array: Array) -> tuple[int, ...]:
    return (array.data.ptr, *array.strides, arrays.element_type(array))


def _nibbles(nibbles: Nibbles) -> tuple[int, ...]:
    places = sum(place << 4 * index for index, place in enumerate(nibbles.places))
    return (*_matrix(nibbles.words), nibbles.axis, places, nibbles.offset)
