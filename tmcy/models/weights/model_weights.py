"""A model's weights on a device, and the three ways to fill them: files, arrays and random numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array
from tmcy.checkpoint.files import StoredTensor
from tmcy.checkpoint.filling import Origin, Seed, fill
from tmcy.checkpoint.packed import PackedWeights
from tmcy.checkpoint.progress import progress
from tmcy.checkpoint.tensors import Piece
from tmcy.models.config import ModelConfig
from tmcy.models.decoder import Decoder
from tmcy.models.lora.store import AdapterStore
from tmcy.models.weights.builder import PlainArray
from tmcy.models.weights.inventory import Inventory, NamedArrays


class ModelWeights:
    """Allocates one rank's weights, unfilled. Writes are queued on the current stream.

    Whatever fills them gives whole tensors, of which the rank takes its pieces. After `load` or
    `randomize`, quantised matrices wait for `process`.

    Attributes:
        decoder: the blocks that hold them.
        adapters: the LoRA adapters over them, which have their own memory.
        named: for each 16-bit tensor, by its Hugging Face name, a view of the storage that the kernels
            read. Queries, keys and values are rows of one matrix, as are gate and up. A tied head is
            the embedding.
    """

    @staticmethod
    def bytes_needed(config: ModelConfig, device: Device, ranks: int = 1) -> int:
        """What each rank's arrays will take, before the arena's rounding."""
        declared, itemsize = Decoder.build(config, 0, ranks).declared, device.storage_dtype(config.shape.dtype).itemsize
        return (
            sum(math.prod(plain.shape) * (4 if plain.float32 else itemsize) for plain in declared.plain)
            + sum(device.quantized_bytes(matrix.format, matrix.shape) for matrix in declared.packed)
            + sum(values.nbytes for _, values in declared.constants)
        )

    def __init__(self, config: ModelConfig, device: Device, arena: Arena, rank: int = 0, ranks: int = 1) -> None:
        self.config, self._device, self._shows_progress = config, device, rank == 0
        self.decoder = Decoder.build(config, rank, ranks, (device, arena))
        declared = self.decoder.declared
        self.adapters = AdapterStore(declared.sites, config.shape.dtype, device)
        self._inventory = Inventory(config, declared)
        self._packed = PackedWeights(declared.packed, device, config.shape.dtype, reordered=config.reordered)
        self.named: dict[str, Array] = {}
        self._places: dict[str, list[tuple[Piece, Array]]] = {}
        for plain in declared.plain:
            self._add_places(plain)
        self.named |= {alias: self.named[name] for alias, name in declared.aliases.items()}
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
        if not self._filled:  # RoPE's tables are in the same arena, so they come back with the first tensor
            for array, values in self.decoder.declared.constants:
                self._device.copy(values, out=array)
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
        description = "Loading quantised weights" if self._shows_progress else None
        self._packed.write(self._packed.plan(self._pending), description)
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
        tasks = self._packed.plan(bucket)
        tied = {name: bucket[alias] for alias, name in self._inventory.aliases.items() if alias in bucket}
        self._fill_plain(tied | bucket)
        self._packed.write(tasks)
        written = set(map(self._unit, bucket))
        self._pending = {name: origin for name, origin in self._pending.items() if self._unit(name) not in written}
        self.mark_filled(bucket)

    def _unit(self, name: str) -> str:
        """What is filled as one: a plain tensor under any of its names, or a quantised module."""
        return name.rpartition(".")[0] if self._packed.owns(name) else self._inventory.aliases.get(name, name)

    def _fill_all(self, tensors: Mapping[str, Origin]) -> None:
        self._fill_plain(tensors, "Loading weights" if self._shows_progress else None)
        self._pending = {name: origin for name, origin in tensors.items() if self._packed.owns(name)}
        self.mark_filled(tensors)

    def _fill_plain(self, tensors: Mapping[str, Origin], description: str | None = None) -> None:
        writes = [(piece, tensors[name], out) for name in tensors for piece, out in self._places.get(name, ())]
        with progress(description, sum(out.nbytes for _, _, out in writes)) as advance:
            fill(self._device, writes, advance)

    def _add_places(self, plain: PlainArray) -> None:
        """Note where each piece goes. A tensor's view in `named` covers its first run of adjacent pieces."""
        start, spans = 0, dict[str, slice]()
        for piece in plain.pieces:
            stop = start + piece.shape[0]
            self._places.setdefault(piece.name, []).append((piece, plain.array[start:stop]))
            span = spans.setdefault(piece.name, slice(start, stop))
            if span.stop == start:
                spans[piece.name] = slice(span.start, stop)
            start = stop
        for name, span in spans.items():
            self.named.setdefault(name, plain.array[span])
