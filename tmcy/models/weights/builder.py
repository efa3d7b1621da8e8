"""Takes the layers' declarations, and makes one rank's arrays for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tmcy.backend.attention import AttentionShape, Rope
from tmcy.backend.deltanet import DeltaNetShape
from tmcy.backend.interface import Arena, Device
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Activation, GemmShapes, Linear, MatrixShape, MixtureShape, Routing
from tmcy.backend.quantized import Quantized, WeightFormat
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.formats import Encoding
from tmcy.checkpoint.packing import PackedMatrix
from tmcy.checkpoint.quantization import Quantization
from tmcy.checkpoint.tensors import INPUTS, OUTPUTS, WIDTH_UNIT, Part, Piece, Share, TensorSpec
from tmcy.models.names import ModuleNames
from tmcy.models.rope import RopeConfig
from tmcy.models.step import Scratch
from tmcy.models.weights.sharding import share
from tmcy.models.weights.stacks import Stack

T = TypeVar("T")
PagedShape = AttentionShape | LatentShape


class PlainArray(NamedTuple):
    """An array that stacks the rows of its pieces: in float32, or else in the model's storage dtype."""

    pieces: list[Piece]
    float32: bool
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:]


class WeightBuilder:
    """Without `memory` it only plans: every array that it gives out is None.

    Attributes:
        hidden: the residual stream's width, all of which every rank holds.
        plain, packed: the arrays and the quantised matrices that a checkpoint fills.
        constants: float32 arrays that the config determines, each with its values.
        aliases: other names of a tensor, such as a tied head's.
        stacks: tensors that may stand in for those of all of a layer's experts.
        sites: the parts of each projection that adapters can change.
        attention_shapes, deltanet_shapes, ropes, caches: what a `Step` must hold, in the order of the indices that
            blocks got.
    """

    def __init__(
        self,
        names: ModuleNames,
        hidden: int,
        dtype: np.dtype,
        kv_bits: int,
        quantization: Quantization | None,
        rank: int,
        ranks: int,
        memory: tuple[Device, Arena] | None,
    ) -> None:
        self.hidden, self.dtype, self.kv_bits, self.rank, self.ranks = Share.whole(hidden), dtype, kv_bits, rank, ranks
        self._names, self._quantization, self._memory = names, quantization, memory
        plain = quantization.plain if quantization else ()
        self._stored_plain = {names.published(f"{module}.weight") for module in plain}
        self.plain: list[PlainArray] = []
        self.packed: list[PackedMatrix] = []
        self.constants: list[tuple[Array, np.ndarray]] = []
        self.aliases: dict[str, str] = {}
        self.attention_shapes: list[PagedShape] = []
        self.deltanet_shapes: list[DeltaNetShape] = []
        self.ropes: list[tuple[Rope, PagedShape]] = []
        self.caches: list[tuple[PagedShape | DeltaNetShape, int]] = []
        self.stacks: dict[str, Stack] = {}
        self.scratches: set[Scratch] = set()
        self.sites: list[Sequence[Part]] = []
        self._rope_configs: list[RopeConfig] = []
        self._cache_indices: dict[str, int] = {}
        self._matrices: set[MatrixShape] = set()
        self._mixtures: set[MixtureShape] = set()
        self._active_weights = 0

    # Sharding

    def share(self, size: int) -> Share:
        """This rank's part of a dimension that is never quantised."""
        return share(size, self.rank, self.ranks, WIDTH_UNIT)

    def share_columns(self, width: int) -> Share:
        """This rank's part of an FFN's width, in whole groups of the quantised format."""
        unit = math.lcm(*(each.unit for each in self._quantization.encodings)) if self._quantization else WIDTH_UNIT
        return share(width, self.rank, self.ranks, unit)

    def encoding(self, module: str) -> Encoding | None:
        """How a projection is quantised, if it is."""
        stack = "".join(module.partition(".experts")[:2])  # a layer's experts may be stored as one
        if self._quantization is None or not self._stored_plain.isdisjoint((f"{module}.weight", f"{stack}.weight")):
            return None
        return self._quantization.encoding_of(*self._names.spellings(module))

    # Tensors

    def vector(
        self, name: str, size: int, own: Share | None = None, *, mean: float = 0.0, float32: bool = False
    ) -> Array:
        """All of a one-dimensional tensor, or a share. Random weights set it to `mean`."""
        spec = TensorSpec(name, (size,), (OUTPUTS,), mean=mean, std=0.0)
        return self._plain([spec.cut(own or Share.whole(size))], float32)

    def table(self, part: Part, *, std: float) -> Array:
        """A matrix whose rows are looked up. It is never quantised."""
        spec = TensorSpec(f"{part.module}.weight", part.matrix, (OUTPUTS, INPUTS), std=std)
        return self._plain([spec.cut(part.rows, part.columns)])

    def filters(self, module: str, channels: int, taps: int, shares: Sequence[Share]) -> Array:
        """Some channels of a depthwise convolution: [channels, 1, taps]."""
        spec = TensorSpec(f"{module}.weight", (channels, 1, taps), (OUTPUTS, None, INPUTS), std=taps**-0.5)
        return self._plain([spec.cut(own, Share.whole(taps)) for own in shares])

    def linear(
        self,
        parts: Sequence[Part],
        *,
        bias: bool = False,
        summed: bool = False,
        quantize: bool = True,
        adaptable: bool = True,
        activation: Activation | None = None,
    ) -> Linear:
        """A projection whose matrix stacks the rows of `parts`.

        Args:
            summed: the ranks' results are added up, so only the first holds the bias.
            adaptable: LoRA adapters may change it. That takes effect through `ModelOps.project` or `addend_of`.
            activation: that of its `Gate` epilogue, if it has one.
        """
        weight, shape = self._matrix(parts, quantize)
        self._matrices.add(shape._replace(activation=activation))
        self._active_weights += shape.outputs * shape.inputs
        site = len(self.sites) if adaptable else None
        self.sites += [parts] * adaptable
        return Linear(weight, self._bias(parts, silent=summed and self.rank > 0) if bias else None, site)

    def head(self, part: Part, tied: Array | None) -> Linear:
        """A projection outside the layers, with its own matrix or a table's. It is never quantised."""
        self._matrices.add(MatrixShape(part.rows.size, part.columns.size, gives_logits=True))
        return Linear(tied if f"{part.module}.weight" in self.aliases else self._plain([_weight(part)]))

    def experts(
        self, gate_up: Sequence[Part], down: Sequence[Part], routing: Routing, activation: Activation, *, bias: bool
    ) -> tuple[Linear, Linear]:
        """The two projections of `ExpertWeights`."""
        (first, first_shape), (second, second_shape) = self._matrix(gate_up), self._matrix(down)
        width = second_shape.inputs
        self._mixtures.add(MixtureShape(routing, width, first_shape.format, second_shape.format, activation))
        self._active_weights += 3 * width * self.hidden.size * routing.top_k
        if not bias:
            return Linear(first), Linear(second)
        return Linear(first, self._bias(gate_up, silent=False)), Linear(second, self._bias(down, silent=self.rank > 0))

    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor that the checkpoint must hold, but for the group indices of reordered matrices."""
        groups = [plain.pieces for plain in self.plain] + [
            rows.pieces for matrix in self.packed for rows in matrix.rows
        ]
        return {piece.name: piece.spec for pieces in groups for piece in pieces}

    # What a step needs

    def scratch(self, name: str, width: int, *, float32: bool = False) -> Scratch:
        self.scratches.add(scratch := Scratch(name, width, float32))
        return scratch

    def attention_ops(self, shape: PagedShape) -> int:
        return _index(self.attention_shapes, shape)

    def deltanet_ops(self, shape: DeltaNetShape) -> int:
        return _index(self.deltanet_shapes, shape)

    def rope(self, config: RopeConfig, shape: PagedShape) -> int:
        """Layers with equal configs share a table. The ops of `shape` compute its angles."""
        index = _index(self._rope_configs, config)
        if index == len(self.ropes):
            long = self.constant(config.long_frequencies) if config.long_frequencies else None
            frequencies = self.constant(config.frequencies)
            rope = Rope(frequencies, config.amplitude, config.dynamic_factor, config.original_length, long)
            self.ropes.append((rope, shape))
        return index

    def cache(self, layer: str, shape: PagedShape | DeltaNetShape, window: int = 0) -> int:
        self._cache_indices[layer] = len(self.caches)
        self.caches.append((shape, window))
        return self._cache_indices[layer]

    def cache_of(self, layer: int) -> int:
        """The cache that an earlier layer declared."""
        return self._cache_indices[f"{self._names.layer}.{layer}"]

    def gemm_shapes(self, layers: int, vocab: int) -> GemmShapes:
        matrices, mixtures = frozenset(self._matrices), frozenset(self._mixtures)
        return GemmShapes(self.dtype, self.hidden.size, vocab, matrices, mixtures, self._active_weights // layers)

    def _matrix(self, parts: Sequence[Part], quantize: bool = True) -> tuple[Array | Quantized, MatrixShape]:
        parts = _joined(parts)
        shape = MatrixShape(sum(part.rows.size for part in parts), parts[0].columns.size)
        encodings = {self.encoding(part.module) if quantize else None: part.module for part in reversed(parts)}
        encoding = next((encoding for encoding in encodings if encoding), None)
        if encoding is None:
            return self._plain([_weight(part) for part in parts]), shape
        if None in encodings:
            covered, left = encodings[encoding], encodings[None]
            raise CheckpointError(f"quantization_config covers {covered} and not {left}, which are one matrix here")
        if len(encodings) > 1:
            modules = " and ".join(encodings.values())
            raise CheckpointError(
                f"quantization_config gives {modules} different formats, but they are one matrix here"
            )
        self.packed.append(matrix := PackedMatrix(parts, encoding))
        matrix.weight = self._quantized(matrix.format, matrix.shape)
        return matrix.weight, shape._replace(format=matrix.format)

    def _bias(self, parts: Sequence[Part], *, silent: bool) -> Array:
        """Rows without a bias on this rank are an empty piece of some bias, which is all padding."""
        biased = next(part for part in parts if part.biased)
        pieces = []
        for part in parts:
            source = part if part.biased else biased
            rows = part.rows if part.biased and not silent else Share(0, 0, part.rows.size)
            pieces.append(TensorSpec.of(f"{source.module}.bias", source.matrix, OUTPUTS).cut(rows))
        return self._plain(pieces)

    def _plain(self, pieces: list[Piece], float32: bool = False) -> Array:
        plain = PlainArray(pieces, float32, None)
        if self._memory:
            device, arena = self._memory
            dtype = np.dtype(np.float32) if float32 else device.storage_dtype(self.dtype)
            plain = plain._replace(array=arena.empty(plain.shape, dtype))
        self.plain.append(plain)
        return plain.array

    def _quantized(self, format: WeightFormat, shape: tuple[int, int]) -> Array:
        return self._memory and self._memory[0].quantized(format, shape, self.dtype, self._memory[1])

    def constant(self, values: Sequence[float]) -> Array:
        array = self._memory and self._memory[1].empty((len(values),), np.float32)
        self.constants.append((array, np.array(values, np.float32)))
        return array


def _index(items: list[T], item: T) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def _weight(part: Part) -> Piece:
    return TensorSpec.of(f"{part.module}.weight", part.matrix, OUTPUTS, INPUTS).cut(part.rows, part.columns)


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Consecutive rows of one module become one part, so that no block of scales is cut between them."""
    joined = [parts[0]]
    for part in parts[1:]:
        (start, stop, size), rows = joined[-1].rows, part.rows
        if part.module == joined[-1].module and stop - start == size and stop == rows.start:
            joined[-1] = part._replace(rows=Share(start, rows.stop, size + rows.size))
        else:
            joined.append(part)
    return joined
