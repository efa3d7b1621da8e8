"""Checks that a checkpoint's files, or a caller's arrays, are the tensors that the config describes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from ml_dtypes import float8_e4m3fn

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.checkpoint.expanded import ExpandedTensor
from tmcy.checkpoint.fields import CheckpointError, listing
from tmcy.checkpoint.files import DTYPES, FLOAT_DTYPES, StoredTensor, stored_tensors
from tmcy.checkpoint.filling import Origin, on_host, same_values
from tmcy.checkpoint.tensors import INPUTS, OUTPUTS, TensorSpec
from tmcy.core.checks import known_keys
from tmcy.models.config import ModelConfig
from tmcy.models.weights.builder import WeightBuilder

logger = logging.getLogger(__name__)

NamedArrays = Mapping[str, object] | Iterable[tuple[str, object]]

Stored = dict[str, tuple[Array, StoredTensor]]
"""A checkpoint's tensors by name, each with the file's tensor that it is, or is a part of."""

_UNUSED = (
    *(".inv_freq", ".weight_shape", ".input_scale", ".input_global_scale", ".input_scale_ub", ".input_zero_point"),
    *(".activation_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
    *("_proj_input_scale", "_proj_activation_scale"),  # those of stacked experts
)
"""These change no weight. Activations and the KV cache are scaled as they come, not by calibration."""


class Inventory:
    """The tensors that a model takes.

    Attributes:
        specs: those that a checkpoint must hold.
        aliases: other names of a tensor, such as a tied head's.
    """

    def __init__(self, config: ModelConfig, declared: WeightBuilder) -> None:
        self._config, self._names, self._stacks = config, config.spec.names, declared.stacks
        self.specs, self.aliases, self._encoding = declared.specs(), declared.aliases, declared.encoding
        self._optional: dict[str, TensorSpec] = {}  # group indices that only confirm the natural order
        self._unquantized: dict[str, TensorSpec] = {}  # what an update may give in place of a module's codes
        for rows in (rows for matrix in declared.packed for rows in matrix.rows):
            module, matrix = rows.part.module, rows.part.matrix
            self._unquantized[f"{module}.weight"] = TensorSpec.of(f"{module}.weight", matrix, OUTPUTS, INPUTS)
            if suffix := rows.encoding.group_index:
                spec = TensorSpec.of(f"{module}.{suffix}", matrix, INPUTS, dtype=np.int32)
                (self.specs if config.reordered else self._optional)[spec.name] = spec

    def find(self, directory: Path) -> dict[str, Origin]:
        """Each tensor's place in the files, or a view of it there. Raises CheckpointError."""
        stored: Stored = {}
        for given, whole in stored_tensors(directory).items():
            for name, tensor in self._published(given, whole):
                if name in stored:
                    raise CheckpointError(f"{directory} holds {name} twice, once as {given}")
                stored[name] = tensor, whole
        for alias, name in self.aliases.items():
            if alias in stored:
                stored.setdefault(name, stored.pop(alias))

        found: dict[str, Origin] = dict(self._take_expanded(stored))
        if missing := [name for name in self.specs if name not in stored and name not in found]:
            raise CheckpointError(f"{directory} lacks {listing(missing)}")
        found |= {name: _take(stored, spec) for name, spec in (self.specs | self._optional).items() if name in stored}
        self._refuse_spares(directory, [name for name, (_, whole) in stored.items() if not _is_inert(name, whole)])
        return found

    def adopt(self, device: Device, tensors: NamedArrays) -> dict[str, Array]:
        """View a bucket of arrays, or raise an error that names the first unfit one."""
        known = self._unquantized | self._optional | self.specs
        known |= {alias: self.specs[name] for alias, name in self.aliases.items()}
        bucket: dict[str, Array] = {}
        for given, source in tensors.items() if isinstance(tensors, Mapping) else tensors:
            given = str(given)
            if self._config.quantization and given.endswith(_UNUSED) or self._names.published(given) is None:
                continue
            try:
                whole = device.adopt(source)
            except TypeError as error:
                raise TypeError(f"{given}: {error}") from None
            codes = whole.view(np.uint8) if whole.dtype == float8_e4m3fn else whole
            for name, array in self._published(given, codes):
                if name not in known and name.endswith(".bias") and not on_host(device, array).any():
                    continue
                known_keys("tensor", [name], known)
                if name in bucket:
                    raise ValueError(f"{name} is given twice")
                is_float = array.dtype in FLOAT_DTYPES.values()
                spec = self._unquantized[name] if is_float and name in self._unquantized else known[name]
                if not spec.fits(array.shape):
                    raise ValueError(f"{name} must have shape {spec.shape}, not {array.shape}")
                if not is_float if spec.dtype is None else array.dtype != spec.dtype:
                    expected = spec.dtype or "bfloat16, float16, float32 or float64"
                    raise ValueError(f"{name} must be {expected}, not {array.dtype}")
                bucket[name] = array
        for alias, name in self.aliases.items():
            if alias in bucket and name in bucket and not _equal(device, bucket[alias], bucket[name]):
                raise ValueError(
                    f"{alias} differs from {name}, but this engine ties them; "
                    'start it with hf_overrides={"tie_word_embeddings": False}'
                )
        return bucket

    def _take_expanded(self, stored: Stored) -> Iterator[tuple[str, ExpandedTensor]]:
        """The 16-bit matrices that the files hold quantised. The config cannot tell: most cover those unsaid."""
        for name, spec in self.specs.items():
            module, is_plain = name.removesuffix(".weight"), name in stored and stored[name][1].format in FLOAT_DTYPES
            if is_plain or name in self._unquantized or module == name or spec.axes != (OUTPUTS, INPUTS):
                continue
            matrix, encoding = (spec.shape[0], spec.shape[1]), self._encoding(module)
            if encoding is None:
                continue
            parts = encoding.tensors(module, matrix)
            index = TensorSpec.of(f"{module}.{encoding.group_index}", matrix, INPUTS, dtype=np.int32)
            if all(each.name in stored for each in parts + [index] * self._config.reordered):
                groups = _take(stored, index).mapped().reshape(-1) if index.name in stored else None
                tensors = [(part, _take(stored, part).mapped()) for part in parts]
                order = None if groups is None else np.argsort(groups, kind="stable")
                yield name, ExpandedTensor(encoding, matrix, tensors, order)

    def _refuse_spares(self, directory: Path, spare: Iterable[str]) -> None:
        names = self._names
        in_use = (*(f"{names.layer}.{i}." for i in range(self._config.layers)), names.final_norm, names.head)
        if ignored := [name for name in spare if name.startswith(in_use)]:
            raise CheckpointError(f"{directory} holds {listing(ignored)}, for which the config has no place")
        if spare:
            logger.warning("%s holds tensors that the model does not use: %s", directory, listing(spare))

    def _published(self, given: str, tensor: StoredTensor | Array) -> Iterable[tuple[str, Array]]:
        """A tensor under its published name. Stacked experts come apart, and what is skipped gives nothing."""
        name = self._names.published(given)
        if name is None:
            return []
        return self._stacks[name].split(given, tensor) if name in self._stacks else [(name, tensor)]


def _take(stored: Stored, spec: TensorSpec) -> Array:
    """Removes a tensor from `stored`, and checks its dtype and shape."""
    tensor, whole = stored.pop(spec.name)
    formats = list(FLOAT_DTYPES) if spec.dtype is None else [key for key in DTYPES if DTYPES[key] == spec.dtype]
    if whole.format not in formats:
        raise CheckpointError(f"{spec.name} in {whole.path} is {whole.format}, not {listing(formats)}")
    if not spec.fits(tensor.shape):
        raise CheckpointError(f"{spec.name} in {whole.path} has shape {tensor.shape}; the config says {spec.shape}")
    return tensor


def _equal(device: Device, first: Array, second: Array) -> bool:
    """A tied model's state dict has one array under both names, which need not be read."""
    if (device.address(first), first.strides, first.dtype) == (device.address(second), second.strides, second.dtype):
        return True
    return same_values(on_host(device, first), on_host(device, second))


def _is_inert(name: str, tensor: StoredTensor) -> bool:
    """Quantisers write a bias of zeros where the model has none, and zero points of zero."""
    return name.endswith(_UNUSED) or name.endswith((".bias", "_zero_point")) and tensor.is_zero()
