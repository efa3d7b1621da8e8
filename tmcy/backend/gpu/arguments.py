"""Packs and checks a kernel's arguments.

Every kernel takes one struct. Its layout is read from the CUDA source, so there is no second copy of
it to keep in step, and Python passes the fields by name. Those of nested structs are passed flat.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from tmcy.backend.gpu.compiler import SOURCES

# C type: (struct format, alignment)
_VALUES = {"int": ("i", 4), "float": ("f", 4), "i64": ("q", 8), "u64": ("Q", 8), "TmaDescriptor": ("128s", 64)}
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?;")


@cache
def _expanded(source: str) -> str:
    """A file's text without comments, after that of the headers it includes."""
    text = re.sub(r"//.*", "", (SOURCES / source).read_text(encoding="utf-8"))
    return "".join(map(_expanded, re.findall(r'#include "(.+)"', text))) + text


@cache
def kernel_structs(source: str) -> dict[str, str]:
    """Each kernel of a file, with the name of its argument's type."""
    return dict(re.findall(r"(\w+)\(\s*const __grid_constant__ (\w+) args\)", _expanded(source)))


def _fields(source: str, name: str) -> Iterator[tuple[str, str, str, str]]:
    """(type, star, name, array length) for the fields that open a struct."""
    body = _expanded(source).split(f"struct {name} {{", 1)[1]
    for line in filter(None, map(str.strip, body.splitlines())):
        if not (match := _FIELD.fullmatch(line)):
            return
        yield match[1], match[2], match[3], match[4]


class ArgumentLayout:
    """The bytes of one kernel's argument. `half` is the dtype that `Half` stands for."""

    def __init__(self, source: str, kernel: str, half: np.dtype) -> None:
        self._source, self._kernel, self._half = source, kernel, half
        self._format = "<"
        self._converters: dict[str, Callable[[Any], Any] | None] = {}
        self._add_struct(kernel_structs(source)[kernel])
        self._struct = struct.Struct(self._format)

    @property
    def size(self) -> int:
        return self._struct.size

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Raises TypeError for a missing or unknown field, and for an array that would be misread."""
        if values.keys() != self._converters.keys():
            raise TypeError(f"{self._kernel}: missing or unknown arguments {sorted(values.keys() ^ self._converters)}")
        return self._struct.pack(
            *[convert(values[name]) if convert else values[name] for name, convert in self._converters.items()]
        )

    def _alignment(self, kind: str, star: str = "") -> int:
        if star or kind in _VALUES:
            return 8 if star else _VALUES[kind][1]
        return max(self._alignment(*field[:2]) for field in _fields(self._source, kind))

    def _align(self, alignment: int) -> None:
        self._format += f"{-struct.calcsize(self._format) % alignment}x"

    def _add_struct(self, struct_name: str) -> None:
        for kind, star, name, length in _fields(self._source, struct_name):
            self._align(self._alignment(kind, star))
            if star:
                self._add("Q", name, self._pointer(kind, name))
            elif length:
                items = struct.Struct(f"<{length}{_VALUES[kind][0]}")
                self._add(f"{items.size}s", name, _packer(items))
            elif kind in _VALUES:
                self._add(_VALUES[kind][0], name, None)
            else:
                self._add_struct(kind)
        self._align(self._alignment(struct_name))

    def _add(self, code: str, name: str, convert: Callable[[Any], Any] | None) -> None:
        self._format += code
        self._converters[name] = convert

    def _pointer(self, kind: str, name: str) -> Callable[[Any], int]:
        """`void*` takes any dtype; records are int32; Halves are read 16 bytes at a time."""
        dtype = {"void": None, "Half": self._half, "float": np.dtype(np.float32)}.get(kind, np.dtype(np.int32))
        alignment = 16 if kind == "Half" else 1

        def address(array: Any) -> int:
            if array is None:
                return 0
            if dtype is not None and array.dtype != dtype:
                raise TypeError(f"{self._kernel}: {name} must be {dtype}, not {array.dtype}")
            if not array.flags.c_contiguous or array.data.ptr % alignment:
                raise TypeError(f"{self._kernel}: {name} must be contiguous and aligned to {alignment} bytes")
            return array.data.ptr

        return address


def _packer(items: struct.Struct) -> Callable[[Any], bytes]:
    return lambda values: items.pack(*values)
