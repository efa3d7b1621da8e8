"""One rank's arrays, and which pieces of a checkpoint's tensors each is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tmcy.backend.interface import ModelShape
from tmcy.backend.quantized import Fp8, WeightFormat
from tmcy.checkpoint.config import ModelConfig
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.formats import Encoding, Grouped, Unquantized
from tmcy.checkpoint.sharding import share, share_heads
from tmcy.checkpoint.tensors import INPUTS, OUTPUTS, Piece, TensorSpec, Window

_UNIT = 64
"""Kernels need widths that are multiples of this."""


class Part(NamedTuple):
    """Windows on a module's matrix."""

    module: str
    matrix: tuple[int, int]
    rows: Window
    columns: Window


@dataclass(frozen=True)
class Slab:
    """The rows that one module gives a packed matrix."""

    role: str
    first_row: int
    part: Part
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, int]:
        return self.part.rows.size, self.part.columns.size

    @cached_property
    def pieces(self) -> list[Piece]:
        specs = self.encoding.tensors(self.part.module, self.part.matrix)
        return [spec.cut(self.part.rows, self.part.columns) for spec in specs]

    def from_16_bits(self) -> Slab:
        """The same rows, to be quantised from the module's plain weight."""
        return Slab(self.role, self.first_row, self.part, Unquantized(self.encoding.format))


@dataclass(frozen=True)
class PackedStack:
    format: WeightFormat
    slabs: list[Slab]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(slab.shape[0] for slab in self.slabs), self.slabs[0].shape[1]


class Layout:
    """Arrays go by role, such as "3.qkv.weight". Each stacks the rows of its pieces, or of its slabs.

    Attributes:
        plain: the 16-bit arrays.
        packed: the quantised matrices.
    """

    def __init__(self, config: ModelConfig, rank: int = 0, ranks: int = 1) -> None:
        if config.reordered and ranks > 1:
            raise CheckpointError(f"desc_act, or actorder by group, is not supported with tp={ranks}")
        self.plain: dict[str, list[Piece]] = {}
        self.packed: dict[str, PackedStack] = {}
        self._config, self._rank, self._ranks = config, rank, ranks
        self._names = names = config.architecture.modules
        self._hidden = hidden = Window.whole(config.shape.hidden)
        self._heads = share_heads(config.shape.heads, config.shape.kv_heads, rank, ranks)

        table, ids = (config.shape.vocab, hidden.size), share(config.shape.vocab, rank, ranks, _UNIT)
        spec = TensorSpec(f"{names.embedding}.weight", table, (OUTPUTS, INPUTS), std=0.02 if config.tied else 1.0)
        self.plain["embedding.weight"] = [spec.cut(ids, hidden)]
        for i in range(config.layers):
            self._add_attention(i, f"{names.layer}.{i}.")
            self._add_ffn(i, f"{names.layer}.{i}.")
        self._add_norm("final_norm", names.final_norm, hidden.size)
        if not config.tied:
            self.plain["head.weight"] = [_weight(Part(names.head, table, ids, hidden))]

    @property
    def shape(self) -> ModelShape:
        """This rank's sizes. They are the same on every rank."""
        whole, mixture = self._config.shape, self._config.mixture
        dense = 0 if mixture and len(mixture.layers) == self._config.layers else whole.intermediate
        return replace(
            whole,
            heads=self._heads[0].size,
            kv_heads=self._heads[1].size,
            intermediate=self._share_ffn(max(dense, mixture.shared_width if mixture else 0)).size,
            experts=mixture.experts if mixture else 0,
            experts_per_token=mixture.per_token if mixture else 0,
            expert_intermediate=self._share_ffn(mixture.width).size if mixture else 0,
            formats=tuple(dict.fromkeys(stack.format for stack in self.packed.values())),
        )

    def slabs(self) -> list[Slab]:
        return [slab for stack in self.packed.values() for slab in stack.slabs]

    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor that the checkpoint must hold, but for the group indices of reordered matrices."""
        groups = [*self.plain.values(), *(slab.pieces for slab in self.slabs())]
        return {piece.name: piece.spec for pieces in groups for piece in pieces}

    def _add_attention(self, i: int, layer: str) -> None:
        config, names, hidden, size = self._config, self._names, self._hidden, self._config.shape.head_dim
        query_heads, kv_heads = self._heads
        queries, keys = config.shape.heads * size, config.shape.kv_heads * size
        if config.architecture.interleaved:
            windows = _interleaved(query_heads, kv_heads, queries // keys)
            modules = [(names.qkv[0], queries + 2 * keys, window) for window in windows]
        else:
            modules = list(zip(names.qkv, (queries, keys, keys), (query_heads, kv_heads, kv_heads), strict=True))
        parts = [Part(layer + name, (rows, hidden.size), heads.times(size), hidden) for name, rows, heads in modules]

        self._add_norm(f"{i}.attention_norm", layer + names.attention_norm, hidden.size)
        self._add_linear(f"{i}.qkv", parts, bias=config.qkv_bias)
        if config.architecture.qk_norm:
            self._add_norm(f"{i}.q_norm", layer + names.q_norm, size)
            self._add_norm(f"{i}.k_norm", layer + names.k_norm, size)
        output = Part(layer + names.output, (hidden.size, queries), hidden, query_heads.times(size))
        self._add_linear(f"{i}.output", [output], bias=config.output_bias, summed=True)
        if (stack := self.packed.get(f"{i}.output.weight")) and kv_heads.size == 1:
            _check_padding(stack.slabs[0])

    def _add_ffn(self, i: int, layer: str) -> None:
        config, names, hidden = self._config, self._names, self._hidden
        self._add_norm(f"{i}.ffn_norm", layer + names.ffn_norm, hidden.size)
        layer, mixture = f"{layer}{names.ffn}.", config.mixture
        if mixture is None or i not in mixture.layers:
            self._add_gated(f"{i}.", [layer], config.shape.intermediate)
            return
        count = mixture.experts
        router = [Part(layer + names.router, (count, hidden.size), Window.whole(count), hidden)]
        if mixture.shared_width:
            router.append(Part(layer + names.shared_gate, (1, hidden.size), Window.whole(1), hidden))
            self._add_gated(f"{i}.shared_", [f"{layer}{names.shared_expert}."], mixture.shared_width)
        self.plain[f"{i}.router.weight"] = [_weight(part) for part in router]
        self._add_gated(f"{i}.", [f"{layer}{names.experts}.{e}." for e in range(count)], mixture.width)

    def _share_ffn(self, width: int) -> Window:
        quantization = self._config.quantization
        return share(width, self._rank, self._ranks, quantization.encoding.unit if quantization else _UNIT)

    def _add_gated(self, prefix: str, ffns: Sequence[str], width: int) -> None:
        names, hidden, own, bias = self._names, self._hidden, self._share_ffn(width), self._config.ffn_bias
        gate_up = [Part(ffn + name, (width, hidden.size), own, hidden) for ffn in ffns for name in names.gate_up]
        self._add_linear(f"{prefix}gate_up", gate_up, bias=bias)
        down = [Part(ffn + names.down, (hidden.size, width), hidden, own) for ffn in ffns]
        self._add_linear(f"{prefix}down", down, bias=bias, summed=True)

    def _add_norm(self, role: str, module: str, size: int) -> None:
        spec = TensorSpec(f"{module}.weight", (size,), (OUTPUTS,), mean=1.0, std=0.0)
        self.plain[f"{role}.weight"] = [spec.cut(Window.whole(size))]

    def _add_linear(self, role: str, parts: list[Part], *, bias: bool, summed: bool = False) -> None:
        """`summed`: the ranks' results are added up, so only the first holds the bias."""
        quantization = self._config.quantization
        covered = [part.module for part in parts if quantization and quantization.covers(part.module)]
        if quantization is None or not covered:
            self.plain[f"{role}.weight"] = [_weight(part) for part in parts]
        elif len(covered) == len(parts):
            self.packed[f"{role}.weight"] = _packed(f"{role}.weight", parts, quantization.encoding)
        else:
            left = next(part.module for part in parts if part.module not in covered)
            raise CheckpointError(f"quantization_config covers {covered[0]} and not {left}, which are one matrix here")
        if bias:
            silent = summed and self._rank > 0
            self.plain[f"{role}.bias"] = [
                TensorSpec.of(f"{module}.bias", matrix, OUTPUTS).cut(Window(0, 0, rows.size) if silent else rows)
                for module, matrix, rows, _ in parts
            ]


def _weight(part: Part) -> Piece:
    return TensorSpec.of(f"{part.module}.weight", part.matrix, OUTPUTS, INPUTS).cut(part.rows, part.columns)


def _packed(role: str, parts: list[Part], encoding: Encoding) -> PackedStack:
    slabs, row = [], 0
    for part in parts:
        slabs.append(Slab(role, row, part, encoding))
        row += part.rows.size
        if part.rows.size % _UNIT or part.columns.size % _UNIT:
            raise CheckpointError(f"{part.module} is {slabs[-1].shape}, but quantised sizes must be multiples of 64")
    format = encoding.format
    if isinstance(format, Fp8) and any(slab.first_row % format.rows for slab in slabs):
        format = Fp8(rows=1)
    return PackedStack(format, slabs)


def _check_padding(slab: Slab) -> None:
    """A padding query of a real KV head has an output, and a code of 0 is not a weight of 0 under a real scale."""
    start, stop, size = slab.part.columns
    if not isinstance(slab.encoding, Grouped) or stop - start in (0, size):
        return
    if slab.encoding.group == 0 or stop % slab.encoding.group:
        raise CheckpointError(
            f"{slab.part.module} has a group_size that its heads cannot be padded under; use a tp that divides them"
        )


def _interleaved(queries: Window, keys: Window, group: int) -> list[Window]:
    """A rank's heads in a matrix that has each KV head's queries, key and value side by side."""
    if queries.size == keys.size * group:
        return [keys.times(group + 2)]
    skipped = 2 * keys.start  # the keys and values of earlier groups
    own = Window(queries.start + skipped, queries.stop + skipped, queries.size)
    return [own, Window(keys.stop * group + skipped, keys.stop * (group + 2), 2)]
