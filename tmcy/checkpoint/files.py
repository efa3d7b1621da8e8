"""Finds tensors in safetensors files without reading them, so that a device can fetch the bytes itself.

A file is a little-endian 64-bit length, a JSON header of that length, and then the tensors.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tmcy.checkpoint.fields import CheckpointError, Fields, read_json

FLOAT_DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
DTYPES: dict[str, np.dtype] = FLOAT_DTYPES | {"I32": np.dtype(np.int32), "F8_E4M3": np.dtype(np.uint8)}
"""The dtypes that tensors may have, by their names in a header. FP8 is handled as its bits."""

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass
class _File:
    path: Path

    @cached_property
    def content(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.uint8, mode="c"))


@dataclass(frozen=True)
class StoredTensor:
    file: _File
    offset: int
    nbytes: int
    format: str
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.format]

    def mapped(self) -> np.ndarray:
        """A view that is read as it is needed. Writing to it does not change the file."""
        return self._bytes().view(self.dtype).reshape(self.shape)

    def is_zero(self) -> bool:
        return not self._bytes().any()

    def _bytes(self) -> np.ndarray:
        return self.file.content[self.offset : self.offset + self.nbytes]


def stored_tensors(directory: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, by name."""
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(directory):
        for name, tensor in _read_header(path).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}")
            tensors[name] = tensor
    return tensors


def _weight_files(directory: Path) -> list[Path]:
    single, index = directory / "model.safetensors", directory / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        fields = Fields(read_json(index), str(index))
        names = sorted({str(name) for name in fields.section("weight_map").values()})
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise fields.error(f"{name} is outside the checkpoint's directory")
        return [directory / name for name in names]
    if paths := sorted(directory.glob("[!.]*.safetensors")):
        return paths
    others = [path.name for suffix in ("bin", "pth", "pt", "gguf") for path in directory.glob(f"*.{suffix}")]
    advice = f"convert {others[0]} to safetensors" if others else "for random weights, set load_format='random'"
    raise CheckpointError(f"{directory} holds no safetensors files; {advice}")


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
            if length > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            if 8 + length > size:
                raise CheckpointError(f"{path} is truncated: it ends within its header, after {size:,} bytes")
            header = file.read(length)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None

    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        owner = _File(path)
        tensors = {name: _tensor(name, entry, owner, 8 + length) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from None
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if end > size:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {end:,} bytes")
    return tensors


def _tensor(name: str, entry: dict, file: _File, data_start: int) -> StoredTensor:
    begin, end = map(int, entry["data_offsets"])
    tensor = StoredTensor(file, data_start + begin, end - begin, str(entry["dtype"]), tuple(map(int, entry["shape"])))
    if begin < 0 or tensor.format in DTYPES and tensor.nbytes != math.prod(tensor.shape) * tensor.dtype.itemsize:
        raise ValueError(f"the offsets of {name} do not fit its shape")
    return tensor
