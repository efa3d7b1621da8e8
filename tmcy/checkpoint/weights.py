"""A model's weights on a device, and the three ways to fill them: files, arrays and random numbers."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tmcy.backend.interface import Arena, Attention, Device, Extent, Linear, Norm, Rope
from tmcy.backend.layouts import Array
from tmcy.checkpoint.config import ModelConfig
from tmcy.checkpoint.fields import CheckpointError, listing
from tmcy.checkpoint.files import FLOAT_DTYPES, StoredTensor, stored_tensors
from tmcy.checkpoint.tensors import TensorSpec, fused_tensors, tensor_specs
from tmcy.core.checks import known_keys

logger = logging.getLogger(__name__)

NamedArrays = Mapping[str, object] | Iterable[tuple[str, object]]


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    ffn_norm: Norm
    gate_up: Linear
    down: Linear


class ModelWeights:
    """Allocates a model's weights, unfilled. Writes are queued on the current stream.

    Attributes:
        named: each Hugging Face name's view of the storage that the kernels read. Queries, keys and
            values are rows of one matrix, as are gate and up. A tied head is the embedding.
    """

    @staticmethod
    def bytes_needed(config: ModelConfig, device: Device) -> int:
        """What the arrays will take, before the arena's rounding."""
        elements = sum(math.prod(spec.shape) for spec in tensor_specs(config))
        return elements * device.storage_dtype(config.shape.dtype).itemsize + 4 * len(config.rope.frequencies)

    def __init__(self, config: ModelConfig, device: Device, arena: Arena) -> None:
        self.config = config
        self.named: dict[str, Array] = {}
        self._device = device
        self._specs = {spec.name: spec for spec in tensor_specs(config)}
        self._arrays = {role: self._allocate(parts, arena) for role, parts in fused_tensors(config).items()}

        self.embedding = self._arrays["embedding.weight"]
        self.layers = [self._layer(i) for i in range(config.layers)]
        self.final_norm = self._norm("final_norm")
        self.head = Linear(self.embedding) if config.tied else self._linear("head")
        rope, modules = config.rope, config.architecture.modules
        frequencies = arena.empty((len(rope.frequencies),), np.float32)
        self.rope = Rope(frequencies, rope.amplitude, rope.dynamic_factor, rope.dynamic_length)

        self._aliases = {f"{modules.head}.weight": f"{modules.embedding}.weight"} if config.tied else {}
        self.named |= {alias: self.named[name] for alias, name in self._aliases.items()}
        self.discard()

    def unfilled(self) -> list[str]:
        """The tensors that hold nothing yet."""
        return [name for name in self._specs if name not in self._filled]

    def discard(self) -> None:
        """Note that the arena has lost its contents."""
        self._filled: set[str] = set()

    def mark_filled(self, names: Iterable[str] | None = None) -> None:
        """Note that these tensors, by default all, have been written through `named`."""
        if not self._filled:  # the RoPE table is in the same arena, so it comes back with the first tensor
            self._device.copy(np.array(self.config.rope.frequencies, np.float32), out=self.rope.frequencies)
        self._filled.update(self._specs if names is None else (self._aliases.get(name, name) for name in names))

    def load(self, directory: str | Path) -> None:
        """Fill everything from safetensors files. Nothing is written unless the checkpoint is whole."""
        extents = []
        for name, tensor in self._match(Path(directory)).items():
            out = self.named[name]
            if tensor.dtype == out.dtype:
                extents.append(Extent(tensor.path, tensor.offset, out))
            else:
                self._device.copy(tensor.mapped(), out=out)
        if extents:
            self._device.read_files(extents)
        self.mark_filled()

    def randomize(self) -> None:
        """Fill everything with the same random numbers each time, for benchmarks."""
        for seed, spec in enumerate(self._specs.values()):
            self._device.fill_normal(self.named[spec.name], mean=spec.mean, std=spec.std, seed=seed)
        self.mark_filled()

    def check(self, tensors: NamedArrays) -> dict[str, Array]:
        """Adopt a bucket of arrays, or raise an error that names the first unfit one."""
        bucket: dict[str, Array] = {}
        for name, source in tensors.items() if isinstance(tensors, Mapping) else tensors:
            known_keys("tensor", [name], self.named)
            if name in bucket:
                raise ValueError(f"{name} is given twice")
            try:
                array = bucket[name] = self._device.adopt(source)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
            if array.shape != self.named[name].shape:
                raise ValueError(f"{name} must have shape {self.named[name].shape}, not {array.shape}")
            if array.dtype not in FLOAT_DTYPES.values():
                raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, not {array.dtype}")
        return bucket

    def update(self, tensors: NamedArrays) -> None:
        """Copy a bucket of NumPy or DLPack arrays in. Nothing is written unless all of them fit."""
        bucket = self.check(tensors)
        for name, array in bucket.items():
            if self._aliases.get(name) not in bucket:
                self._device.copy(array, out=self.named[name])
        self.mark_filled(bucket)

    def _match(self, directory: Path) -> dict[str, StoredTensor]:
        """Find each tensor in the files, and make sure that they hold the model that the config describes."""
        stored = stored_tensors(directory)
        if not any(name.startswith("model.") for name in stored):  # saved without its head, as embedding models are
            stored = {name if name in self.named else f"model.{name}": tensor for name, tensor in stored.items()}
        for alias, name in self._aliases.items():
            if alias in stored:
                stored.setdefault(name, stored.pop(alias))

        if missing := [name for name in self._specs if name not in stored]:
            raise CheckpointError(f"{directory} lacks {listing(missing)}")
        for name, spec in self._specs.items():
            tensor = stored[name]
            if tensor.shape != spec.shape:
                raise CheckpointError(f"{name} in {tensor.path} has shape {tensor.shape}; the config says {spec.shape}")
            if tensor.format not in FLOAT_DTYPES:
                raise CheckpointError(f"{name} in {tensor.path} is {tensor.format}, not {listing(FLOAT_DTYPES)}")

        spare = [name for name in stored if name not in self._specs and not name.endswith("rotary_emb.inv_freq")]
        modules = self.config.architecture.modules
        in_use = (*(f"{modules.layer}.{i}." for i in range(self.config.layers)), modules.final_norm, modules.head)
        if ignored := [name for name in spare if name.startswith(in_use)]:
            raise CheckpointError(f"{directory} holds {listing(ignored)}, for which the config has no place")
        if spare:
            logger.warning("%s holds tensors that the model does not use: %s", directory, listing(spare))
        return {name: stored[name] for name in self._specs}

    def _allocate(self, parts: list[TensorSpec], arena: Arena) -> Array:
        rows = sum(part.shape[0] for part in parts)
        array = arena.empty((rows, *parts[0].shape[1:]), self._device.storage_dtype(self.config.shape.dtype))
        start = 0
        for part in parts:
            self.named[part.name] = array[start : start + part.shape[0]]
            start += part.shape[0]
        return array

    def _norm(self, role: str) -> Norm:
        return Norm(self._arrays[f"{role}.weight"], self.config.norm_eps)

    def _linear(self, role: str) -> Linear:
        return Linear(self._arrays[f"{role}.weight"], self._arrays.get(f"{role}.bias"))

    def _layer(self, i: int) -> LayerWeights:
        architecture = self.config.architecture
        return LayerWeights(
            attention_norm=self._norm(f"{i}.attention_norm"),
            qkv=self._linear(f"{i}.qkv"),
            attention=Attention(
                scale=self.config.shape.head_dim**-0.5,
                window=self.config.windows[i],
                q_norm=self._norm(f"{i}.q_norm") if architecture.qk_norm else None,
                k_norm=self._norm(f"{i}.k_norm") if architecture.qk_norm else None,
                interleaved=architecture.interleaved,
            ),
            output=self._linear(f"{i}.output"),
            ffn_norm=self._norm(f"{i}.ffn_norm"),
            gate_up=self._linear(f"{i}.gate_up"),
            down=self._linear(f"{i}.down"),
        )
