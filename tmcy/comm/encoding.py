"""Plain data as JSON, with its arrays and bytes apart, so that they travel without a copy and no pickle is loaded."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from tmcy.core.request import CacheSalt, OutputRanges, RequestSpec
from tmcy.core.sampling_params import PackedSamplingParams

_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (RequestSpec, PackedSamplingParams, CacheSalt, OutputRanges)
}
"""The named tuples that keep their type on the way."""


def encode(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """The text, and the byte arrays that it refers to, in order. Other types than `HostComm` lists raise TypeError."""
    buffers: list[np.ndarray] = []

    def walk(item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (bool, int, float, str):
            return item
        if kind is list:
            return [walk(each) for each in item]
        if kind is tuple:
            return {"tuple": [walk(each) for each in item]}
        if kind in _RECORDS.values():
            return {kind.__name__: [walk(each) for each in item]}
        if kind is dict:
            return {"dict": [[walk(key), walk(each)] for key, each in item.items()]}
        if kind is bytes:
            return {"bytes": walk(np.frombuffer(item, np.uint8))}
        if not isinstance(item, (np.ndarray, np.generic)) or item.dtype.hasobject:
            raise TypeError(f"a {kind.__name__} cannot be sent to another node")
        buffers.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
        return {"array" if isinstance(item, np.ndarray) else "scalar": [_describe(item.dtype), item.shape]}

    tree = walk(value)
    return json.dumps([[len(buffer) for buffer in buffers], tree]).encode(), buffers


class Decoder:
    """Reads `encode`'s text. Fill `buffers` with the sender's, and then take `value()`."""

    def __init__(self, text: bytes | bytearray) -> None:
        sizes, self._tree = json.loads(text)
        self.buffers = [np.empty(size, np.uint8) for size in sizes]

    def value(self) -> Any:
        return _build(self._tree, iter(self.buffers))


def _describe(dtype: np.dtype) -> Any:
    return dtype.name if dtype.isbuiltin == 2 else dtype_to_descr(dtype)  # 2: a type that NumPy knows only by name


def _build(tree: Any, buffers: Iterator[np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [_build(each, buffers) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tuple":
        return tuple(_build(content, buffers))
    if kind in _RECORDS:
        return _RECORDS[kind](*_build(content, buffers))
    if kind == "dict":
        return dict(_build(content, buffers))
    if kind == "bytes":
        return _build(content, buffers).tobytes()
    description, shape = content
    array = next(buffers).view(descr_to_dtype(description)).reshape(shape)
    return array if kind == "array" else array[()]
