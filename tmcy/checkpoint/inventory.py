"""Checks that a checkpoint's files, or a caller's arrays, are the tensors that the config describes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from ml_dtypes import float8_e4m3fn

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.backend.rounding import ceil_div
from tmcy.checkpoint.config import ModelConfig
from tmcy.checkpoint.fields import CheckpointError, listing
from tmcy.checkpoint.files import DTYPES, FLOAT_DTYPES, StoredTensor, stored_tensors
from tmcy.checkpoint.filling import on_host
from tmcy.checkpoint.layout import Layout
from tmcy.checkpoint.tensors import INPUTS, OUTPUTS, TensorSpec
from tmcy.core.checks import known_keys

logger = logging.getLogger(__name__)

NamedArrays = Mapping[str, object] | Iterable[tuple[str, object]]

_UNUSED = (
    *(".inv_freq", ".weight_shape", ".input_scale", ".input_scale_ub", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
"""These change no weight. Activations and the KV cache are scaled as they come, not by calibration."""


class Inventory:
    """The tensors that a model takes.

    Attributes:
        specs: those that a checkpoint must hold.
        aliases: a tied head's name, and the embedding's.
    """

    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        self._config, names = config, config.architecture.modules
        self.specs = layout.specs()
        self.aliases = {f"{names.head}.weight": f"{names.embedding}.weight"} if config.tied else {}
        self._optional: dict[str, TensorSpec] = {}  # group indices that only confirm the natural order
        self._unquantized: dict[str, TensorSpec] = {}  # what an update may give in place of a module's codes
        for slab in layout.slabs():
            module, matrix = slab.part.module, slab.part.matrix
            self._unquantized[f"{module}.weight"] = TensorSpec.of(f"{module}.weight", matrix, OUTPUTS, INPUTS)
            if suffix := slab.encoding.group_index:
                spec = TensorSpec.of(f"{module}.{suffix}", matrix, INPUTS, dtype=np.int32)
                (self.specs if config.reordered else self._optional)[spec.name] = spec

    def find(self, directory: Path) -> dict[str, StoredTensor]:
        """Each tensor's place in the files. Raises CheckpointError."""
        stored = stored_tensors(directory)
        if not any(name.startswith("model.") for name in stored):  # saved without its head, as embedding models are
            kept = self.specs.keys() | self.aliases.keys()
            stored = {name if name in kept else f"model.{name}": tensor for name, tensor in stored.items()}
        for alias, name in self.aliases.items():
            if alias in stored:
                stored.setdefault(name, stored.pop(alias))

        if missing := [name for name in self.specs if name not in stored]:
            raise CheckpointError(f"{directory} lacks {listing(missing)}")
        found = {}
        for name, spec in (self.specs | self._optional).items():
            if name not in stored:
                continue
            tensor = found[name] = stored.pop(name)
            formats = list(FLOAT_DTYPES) if spec.dtype is None else [key for key in DTYPES if DTYPES[key] == spec.dtype]
            if not spec.fits(tensor.shape):
                raise CheckpointError(f"{name} in {tensor.path} has shape {tensor.shape}; the config says {spec.shape}")
            if tensor.format not in formats:
                raise CheckpointError(f"{name} in {tensor.path} is {tensor.format}, not {listing(formats)}")
        self._refuse_spares(directory, {name: tensor for name, tensor in stored.items() if not _is_inert(name, tensor)})
        return found

    def adopt(self, device: Device, tensors: NamedArrays) -> dict[str, Array]:
        """View a bucket of arrays, or raise an error that names the first unfit one."""
        known = self._unquantized | self._optional | self.specs
        known |= {alias: self.specs[name] for alias, name in self.aliases.items()}
        bucket: dict[str, Array] = {}
        for given, source in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if self._config.quantization and str(given).endswith(_UNUSED):
                continue
            try:
                whole = device.adopt(source)
            except TypeError as error:
                raise TypeError(f"{given}: {error}") from None
            for name, array in self._unfused(
                str(given), whole.view(np.uint8) if whole.dtype == float8_e4m3fn else whole
            ):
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
        return bucket

    def _refuse_spares(self, directory: Path, spare: Iterable[str]) -> None:
        names = self._config.architecture.modules
        in_use = (*(f"{names.layer}.{i}." for i in range(self._config.layers)), names.final_norm, names.head)
        if ignored := [name for name in spare if name.startswith(in_use)]:
            raise CheckpointError(f"{directory} holds {listing(ignored)}, for which the config has no place")
        if spare:
            logger.warning("%s holds tensors that the model does not use: %s", directory, listing(spare))

    def _unfused(self, name: str, array: Array) -> Iterator[tuple[str, Array]]:
        """In memory, transformers 5 stacks a layer's experts and calls every mixture "mlp". Files do not."""
        names, (layer, found, inner) = self._config.architecture.modules, name.partition(".mlp.")
        mixture = self._config.mixture
        if not found or mixture is None:
            yield name, array
        elif inner in ("experts.gate_up_proj", "experts.down_proj"):
            modules, count = names.gate_up if "gate_up" in inner else (names.down,), mixture.experts
            if array.ndim != 3 or len(array) != count:
                raise ValueError(f"{name} must hold a matrix for each of {count} experts, not shape {array.shape}")
            rows = ceil_div(array.shape[1], len(modules))
            for expert in range(count):
                for i, module in enumerate(modules):
                    matrix = array[expert, i * rows : (i + 1) * rows]
                    yield f"{layer}.{names.ffn}.{names.experts}.{expert}.{module}.weight", matrix
        else:
            yield f"{layer}.{names.ffn}.{inner}", array


def _is_inert(name: str, tensor: StoredTensor) -> bool:
    """Quantisers write a bias of zeros where the model has none, and zero points of zero."""
    return name.endswith(_UNUSED) or name.endswith((".bias", "_zero_point")) and tensor.is_zero()
