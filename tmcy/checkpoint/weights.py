"""A model's weights on a device, and the three ways to fill them: files, arrays and random numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, QkvLayout, Rope
from tmcy.backend.interface import Arena, Device, Experts, Linear, Norm
from tmcy.backend.layouts import Array
from tmcy.checkpoint.config import ModelConfig
from tmcy.checkpoint.files import StoredTensor
from tmcy.checkpoint.filling import Origin, Seed, fill
from tmcy.checkpoint.inventory import Inventory, NamedArrays
from tmcy.checkpoint.layout import Layout
from tmcy.checkpoint.packed import PackedWeights
from tmcy.checkpoint.tensors import Piece


@dataclass(frozen=True)
class LayerWeights:
    """In a layer with `experts`, `gate_up` and `down` are those of all the experts."""

    attention_norm: Norm
    qkv: Linear
    attention: AttentionParams
    output: Linear
    ffn_norm: Norm
    gate_up: Linear
    down: Linear
    experts: Experts | None = None


class ModelWeights:
    """Allocates one rank's weights, unfilled. Writes are queued on the current stream.

    Whatever fills them gives whole tensors, of which the rank takes its pieces. After `load` or
    `randomize`, quantised matrices wait for `process`.

    Attributes:
        shape: what this rank's kernels are for.
        named: for each 16-bit tensor, by its Hugging Face name, a view of the storage that the kernels
            read. Queries, keys and values are rows of one matrix, as are gate and up. A tied head is
            the embedding.
    """

    @staticmethod
    def bytes_needed(config: ModelConfig, device: Device, ranks: int = 1) -> int:
        """What each rank's arrays will take, before the arena's rounding."""
        layout = Layout(config, 0, ranks)
        elements = sum(math.prod(piece.shape) for pieces in layout.plain.values() for piece in pieces)
        packed = sum(device.quantized_bytes(stack.format, stack.shape) for stack in layout.packed.values())
        return elements * device.storage_dtype(config.shape.dtype).itemsize + packed + 4 * len(config.rope.frequencies)

    def __init__(self, config: ModelConfig, device: Device, arena: Arena, rank: int = 0, ranks: int = 1) -> None:
        layout = Layout(config, rank, ranks)
        self.config = config
        self.shape = layout.shape
        self.named: dict[str, Array] = {}
        self._device = device
        self._inventory = Inventory(config, layout)
        self._places: dict[str, list[tuple[Piece, Array]]] = {}
        self._packed = PackedWeights(config, layout, device, arena)
        self._arrays = {role: self._allocate(pieces, arena) for role, pieces in layout.plain.items()}
        self._arrays |= self._packed.matrices

        self.embedding = self._arrays["embedding.weight"]
        self.layers = [self._layer(i) for i in range(config.layers)]
        self.final_norm = self._norm("final_norm")
        self.head = Linear(self._arrays.get("head.weight", self.embedding))
        self.named |= dict.fromkeys(self._inventory.aliases, self.head.weight)
        rope = config.rope
        frequencies = arena.empty((len(rope.frequencies),), np.float32)
        self.rope = Rope(frequencies, rope.amplitude, rope.dynamic_factor, rope.dynamic_length)
        self.discard()

    def unfilled(self) -> list[str]:
        """The tensors that hold nothing yet."""
        return [name for name in self._inventory.specs if self._unit(name) not in self._filled]

    def discard(self) -> None:
        """Note that the arena has lost its contents."""
        self._filled: set[str] = set()
        self._pending: dict[str, Origin] = {}
        self._packed.forget()

    def mark_filled(self, names: Iterable[str]) -> None:
        """Note that these tensors have been written through `named`."""
        if not self._filled:  # the RoPE table is in the same arena, so it comes back with the first tensor
            self._device.copy(np.array(self.config.rope.frequencies, np.float32), out=self.rope.frequencies)
        self._filled.update(map(self._unit, names))

    def load(self, directory: str | Path) -> None:
        """Fill everything from safetensors files. Nothing is written unless the checkpoint is whole."""
        self._fill_all(self._inventory.find(Path(directory)))

    def randomize(self) -> None:
        """Fill everything with the same random numbers each time, for benchmarks."""
        plain = {name: Seed(seed) for seed, name in enumerate(self._places)}
        self._fill_all(self._packed.random_tensors(len(plain)) | plain)

    def editable(self) -> dict[str, Array]:
        """`named`, and as host arrays the checkpoint's tensors that `process` has yet to pack."""
        for name, origin in self._pending.items():
            if isinstance(origin, StoredTensor):
                self._pending[name] = origin.mapped()
        return self.named | {name: origin for name, origin in self._pending.items() if not isinstance(origin, Seed)}

    def process(self) -> None:
        """Quantise and pack what `load` or `randomize` left, a few matrices at a time."""
        self._packed.write(self._packed.plan(self._pending))
        self._pending = {}

    def check(self, tensors: NamedArrays) -> dict[str, Array]:
        """Adopt a bucket of arrays, or raise an error that names the first unfit one."""
        bucket = self._inventory.adopt(self._device, tensors)
        self._packed.plan(bucket)
        return bucket

    def update(self, tensors: NamedArrays) -> None:
        """Copy a bucket of NumPy or DLPack arrays in. Nothing is written unless all of them fit.

        A quantised module takes all of its checkpoint's tensors at once, or a plain weight to quantise.
        """
        bucket = self._inventory.adopt(self._device, tensors)
        jobs = self._packed.plan(bucket)
        tied = {name: bucket[alias] for alias, name in self._inventory.aliases.items() if alias in bucket}
        self._fill_plain(tied | bucket)
        self._packed.write(jobs)
        written = set(map(self._unit, bucket))
        self._pending = {name: origin for name, origin in self._pending.items() if self._unit(name) not in written}
        self.mark_filled(bucket)

    def _unit(self, name: str) -> str:
        """What is filled as one: a plain tensor under any of its names, or a quantised module."""
        return name.rpartition(".")[0] if self._packed.owns(name) else self._inventory.aliases.get(name, name)

    def _fill_all(self, tensors: Mapping[str, Origin]) -> None:
        self._fill_plain(tensors)
        self._pending = {name: origin for name, origin in tensors.items() if self._packed.owns(name)}
        self.mark_filled(tensors)

    def _fill_plain(self, tensors: Mapping[str, Origin]) -> None:
        places = self._places
        fill(self._device, ((piece, tensors[name], out) for name in tensors for piece, out in places.get(name, ())))

    def _allocate(self, pieces: list[Piece], arena: Arena) -> Array:
        rows = sum(piece.shape[0] for piece in pieces)
        array = arena.empty((rows, *pieces[0].shape[1:]), self._device.storage_dtype(self.config.shape.dtype))
        start, spans = 0, dict[str, slice]()
        for piece in pieces:
            span = slice(start, start + piece.shape[0])
            self._places.setdefault(piece.name, []).append((piece, array[span]))
            spans[piece.name], start = slice(spans.get(piece.name, span).start, span.stop), span.stop
        for name, span in spans.items():
            self.named.setdefault(name, array[span])
        return array

    def _norm(self, role: str) -> Norm:
        return Norm(self._arrays[f"{role}.weight"], self.config.norm_eps)

    def _linear(self, role: str) -> Linear:
        return Linear(self._arrays[f"{role}.weight"], self._arrays.get(f"{role}.bias"))

    @property
    def attention_shape(self) -> AttentionShape:
        shape, layout = self.shape, QkvLayout.INTERLEAVED if self.config.architecture.interleaved else QkvLayout.QKV
        return AttentionShape(
            shape.dtype, shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim, shape.kv_bits, layout
        )

    def _head_norms(self, i: int) -> HeadNorms:
        q_norm, k_norm = self._norm(f"{i}.q_norm"), self._norm(f"{i}.k_norm")
        return HeadNorms(q_norm.eps, q_norm.weight, k_norm.weight)

    def _layer(self, i: int) -> LayerWeights:
        architecture, mixture = self.config.architecture, self.config.mixture
        gate_up, down, experts = self._linear(f"{i}.gate_up"), self._linear(f"{i}.down"), None
        if mixture and i in mixture.layers:
            shared = None
            if mixture.shared_width:
                shared = self._linear(f"{i}.shared_gate_up"), self._linear(f"{i}.shared_down")
            experts = Experts(self._linear(f"{i}.router"), gate_up, down, mixture.renormalize, shared)
        return LayerWeights(
            attention_norm=self._norm(f"{i}.attention_norm"),
            qkv=self._linear(f"{i}.qkv"),
            attention=AttentionParams(
                scale=self.config.shape.head_dim**-0.5,
                window=self.config.windows[i],
                norms=self._head_norms(i) if architecture.qk_norm else None,
            ),
            output=self._linear(f"{i}.output"),
            ffn_norm=self._norm(f"{i}.ffn_norm"),
            gate_up=gate_up,
            down=down,
            experts=experts,
        )
