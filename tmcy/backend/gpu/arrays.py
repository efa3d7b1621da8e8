"""Launches cuda/arrays.cu: conversions and fills."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.variants import ARRAYS
from tmcy.backend.layouts import Array

ELEMENT_TYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
)
MAX_DIMENSIONS = 4


def element_type(array: Array) -> int:
    return _element_type(array.dtype)


@cache
def _element_type(dtype: np.dtype) -> int:
    """NumPy works a dtype's name out anew each time."""
    if dtype.name not in ELEMENT_TYPES:
        raise TypeError(f"arrays of {dtype} are not supported")
    return ELEMENT_TYPES.index(dtype.name)


def _spread(launcher: Launcher, name: str, size: int, /, **fields: Any) -> None:
    blocks = min(math.ceil(size / 256), 16 * launcher.multiprocessors)
    launcher.kernel(ARRAYS, name)((blocks,), 256, overlap=False, **fields)


def convert(launcher: Launcher, source: Array, out: Array) -> None:
    """out[...] = source, for device arrays of one shape."""
    missing = MAX_DIMENSIONS - out.ndim
    if missing < 0:
        raise ValueError(f"an array of shape {out.shape} has more than {MAX_DIMENSIONS} dimensions")
    _spread(
        launcher,
        "convert",
        out.size,
        source=source.data.ptr,
        target=out.data.ptr,
        shape=(1,) * missing + out.shape,
        source_strides=(0,) * missing + source.strides,
        target_strides=(0,) * missing + out.strides,
        source_type=element_type(source),
        target_type=element_type(out),
    )


def find_extremes(launcher: Launcher, values: Array, out: Array) -> None:
    """Write the minimum and the maximum of contiguous integers to two int64."""
    launcher.kernel(ARRAYS, "extremes")(
        (1,), 1024, overlap=False, values=values, out=out, count=values.size, **_elements(values)
    )


def flag_non_finite(launcher: Launcher, values: Array, out: Array) -> None:
    _spread(launcher, "flag_non_finite", values.size, values=values, out=out, count=values.size, **_elements(values))


def fill_normal(launcher: Launcher, out: Array, mean: float, std: float, seed: int) -> None:
    _spread(launcher, "fill_normal", out.size, out=out, count=out.size, seed=seed, mean=mean, std=std, **_elements(out))


def _elements(array: Array) -> dict[str, int]:
    return {"type": element_type(array), "item_bytes": array.itemsize}
