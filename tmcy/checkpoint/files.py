"""Finds tensors in safetensors files without reading them, so that a device can fetch the bytes itself.

The safetensors library validates each file and describes its tensors.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors import SafetensorError, safe_open

from tmcy.checkpoint.fields import CheckpointError, Fields, read_json

FLOAT_DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
DTYPES: dict[str, np.dtype] = FLOAT_DTYPES | {
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "F8_E4M3": np.dtype(np.uint8),
    "U8": np.dtype(np.uint8),
}
"""The dtypes that tensors may have, by their names in a header. FP8 is handled as its bits."""

_INDEX = "model.safetensors.index.json"
_FAULTS = {  # by the words of the library's error
    "header too small|invalid header length|not fully covered": "is truncated, or has bytes after its last tensor",
    "header too large": "is not a safetensors file",
}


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


def stored_tensors(source: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint's directory, or of one safetensors file, by name."""
    tensors: dict[str, StoredTensor] = {}
    for path in [source] if source.is_file() else _weight_files(source):
        for name, tensor in _describe(path).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}")
            tensors[name] = tensor
    return tensors


def indexed_files(directory: Path) -> list[str]:
    """The names of the files that the checkpoint's index lists."""
    fields = Fields(read_json(directory / _INDEX), str(directory / _INDEX))
    names = sorted({str(name) for name in fields.section("weight_map").values()})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise fields.error(f"{name} is outside the checkpoint's directory")
    return names


def _weight_files(directory: Path) -> list[Path]:
    if (single := directory / "model.safetensors").exists():
        with suppress(CheckpointError):  # an index beside it is stale, unless a quantiser has added an MTP layer's file
            if single.name in (names := indexed_files(directory)):
                return [directory / name for name in names if (directory / name).exists()]
        return [single]
    if (directory / _INDEX).exists():
        return [directory / name for name in indexed_files(directory)]
    if paths := sorted(directory.glob("[!.]*.safetensors")):
        return paths
    others = [path.name for suffix in ("bin", "pth", "pt", "gguf") for path in directory.glob(f"*.{suffix}")]
    advice = f"convert {others[0]} to safetensors" if others else "for random weights, set load_format='random'"
    raise CheckpointError(f"{directory} holds no safetensors files; {advice}")


def _describe(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as stream:
            if stream.read(8) == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        with safe_open(path, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        fault = next(
            (fault for words, fault in _FAULTS.items() if re.search(words, str(error))), "has a damaged header"
        )
        raise CheckpointError(f"{path} {fault} ({error})") from None

    # The library gives no offsets, but it has checked that the tensors follow each other to the end of the file.
    sizes = {name: math.prod(each.get_shape()) * _bits(each.get_dtype()) // 8 for name, each in slices.items()}
    file, offset, tensors = _File(path), path.stat().st_size - sum(sizes.values()), {}
    for name, each in slices.items():
        tensors[name] = StoredTensor(file, offset, sizes[name], each.get_dtype(), tuple(each.get_shape()))
        offset += sizes[name]
    return tensors


def _bits(dtype: str) -> int:
    """The first number in a dtype's name, as in BF16 or F8_E4M3. BOOL has none."""
    return int(number[0]) if (number := re.search(r"\d+", dtype)) else 8
