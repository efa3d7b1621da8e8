"""Attention in float32. `AttentionOps` says what each op does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tmcy.backend.attention import AttentionParams, AttentionShape, HeadNorms, ProjectionNorms, Rope
from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, Array, SplitPolicy, StepPlan
from tmcy.backend.reference.quantization import round_cells
from tmcy.backend.reference.streams import HostDriver, Queueing, queued
from tmcy.backend.rounding import ceil_div


def block_bytes(shape: AttentionShape) -> int:
    return shape.kv_heads * 2 * BLOCK_TOKENS * shape.head_dim * 4


class Run(NamedTuple):
    """Consecutive tokens of one sequence: their rows in the step, their positions, and its blocks."""

    rows: slice
    positions: np.ndarray
    blocks: np.ndarray
    decoding: bool

    def read(self, cells: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """From a cache [blocks, BLOCK_TOKENS, ...]."""
        return cells[self.blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS]


def _run(plan: StepPlan, token: int, position: int, table: int, count: int, *, limit: int, decoding: bool) -> Run:
    if not 0 < count <= limit:
        raise ValueError(f"a work item of {count} tokens; the limit is {limit}")
    end = position + count
    blocks = plan.blocks[table : table + ceil_div(end, BLOCK_TOKENS)]
    return Run(slice(token, token + count), np.arange(position, end), blocks, decoding)


def _head_norm(heads: np.ndarray, weight: np.ndarray | None, norms: HeadNorms) -> np.ndarray:
    normed = heads / np.sqrt(np.mean(heads * heads, axis=-1, keepdims=True) + np.float32(norms.eps))
    return normed if weight is None else (weight + np.float32(norms.centred)) * normed


def rotate(heads: np.ndarray, rotary: np.ndarray | None) -> np.ndarray:
    """Turn [tokens, heads, head_dim] by [tokens, rotary_dim / 2, (cos, sin)]."""
    if rotary is None:
        return heads
    cos, sin = rotary[:, None, :, 0], rotary[:, None, :, 1]
    low, high, rest = np.split(heads, [rotary.shape[1], 2 * rotary.shape[1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


class ReferencePagedOps(Queueing):
    """What the kinds of attention share."""

    split_policy = SplitPolicy(items=8, min_blocks=1)  # splits change nothing here, but the planner gets exercise

    def __init__(self, driver: HostDriver, max_query_tokens: int) -> None:
        super().__init__(driver)
        self._max_query_tokens = max_query_tokens

    @queued
    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        _, positions, lengths = plan.tokens.T
        frequencies = rope.frequencies
        if rope.dynamic_factor:
            stretch = rope.dynamic_factor * (np.maximum(lengths / rope.original_length, 1) - 1) + 1
            exponents = -np.arange(len(frequencies)) / (len(frequencies) - 1)
            frequencies = (frequencies * stretch[:, None] ** exponents).astype(np.float32)
        if rope.long_frequencies is not None:
            frequencies = np.where(lengths[:, None] > rope.original_length, rope.long_frequencies, frequencies)
        angles = positions[:, None].astype(np.float32) * frequencies
        out[..., 0] = rope.amplitude * np.cos(angles)
        out[..., 1] = rope.amplitude * np.sin(angles)

    def _write_and_list(self, plan: StepPlan, cells: np.ndarray, new_cells: np.ndarray | None) -> Iterator[Run]:
        """Each run of the step, as soon as the cache is promised to hold what the run reads."""
        limit = min(plan.max_query_tokens, self._max_query_tokens)
        prefills = [
            _run(plan, *item, limit=PREFILL_TILE, decoding=False) for item in plan.prefill_work.tolist() if item[-1]
        ]
        decodes = [
            _run(plan, token, position, table, count, limit=limit, decoding=True)
            for token, position, table, split, splits, count in plan.decode_work.tolist()
            if splits and split == 0
        ]
        if new_cells is None:
            yield from prefills + decodes
            return
        if self._driver.strict:  # kernels may overwrite the rest of a sequence's last block
            for run in prefills + decodes:
                cells[run.blocks[-1], run.positions[-1] % BLOCK_TOKENS + 1 :] = np.nan
        for runs in prefills, *([run] for run in decodes):
            for run in runs:
                cells[run.blocks[run.positions // BLOCK_TOKENS], run.positions % BLOCK_TOKENS] = new_cells[run.rows]
            yield from runs


class ReferenceAttentionOps(ReferencePagedOps):
    def __init__(self, driver: HostDriver, shape: AttentionShape, max_query_tokens: int) -> None:
        super().__init__(driver, max_query_tokens)
        self._shape = shape
        self._places = places = shape.places
        kv_heads, members = np.divmod(np.arange(shape.heads), shape.group)
        self._query_places = kv_heads * places.group_stride + members * places.query_stride
        self._key_places, self._value_places = (
            (first or 0) + np.arange(shape.kv_heads) * places.kv_stride for first in (places.key, places.value)
        )

    @queued
    def sum_squares(self, qkv: Array, *, out: Array) -> None:
        for column, places in enumerate((self._query_places, self._key_places)):
            out[:, column] = np.square(self._heads(qkv)[:, places]).sum(axis=(1, 2))

    @queued
    def normalize_projections(self, qkv: Array, squares: Array, norms: ProjectionNorms) -> None:
        means = squares / np.array([norms.q_width, norms.k_width], np.float32)
        scales, heads = 1 / np.sqrt(means + np.float32(norms.eps)), self._heads(qkv)
        parts = (self._query_places, norms.q_weight), (self._key_places, norms.k_weight)
        for column, (places, weight) in enumerate(parts):
            heads[:, places] *= scales[:, column, None, None] * weight.reshape(len(places), -1)

    @queued
    def write_cache(
        self, kv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan
    ) -> None:
        keys, values = kv.reshape(len(kv), 2, self._shape.kv_heads, self._shape.head_dim).swapaxes(0, 1)
        list(self._write_and_list(plan, self._cells(cache), self._new_cells(keys, values, attention.norms, rotary)))

    @queued
    def attend(
        self, qkv: Array, attention: AttentionParams, rotary: Array | None, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        shape, heads = self._shape, self._heads(qkv)
        if (rotary is None) != (shape.rotary_dim == 0):
            raise ValueError(f"rotary must be None exactly when rotary_dim is 0; it is {shape.rotary_dim}")
        cells, queries, new_cells = self._cells(cache), heads[:, self._query_places], None
        if attention.norms:
            queries = _head_norm(queries, attention.norms.q_weight, attention.norms)
        queries = rotate(queries, rotary)
        if shape.writes_cache:
            keys, values = heads[:, self._key_places], heads[:, self._value_places]
            new_cells = self._new_cells(keys, values, attention.norms, rotary)

        for run in self._write_and_list(plan, cells, new_cells):
            mixed = self._attention(queries[run.rows], cells, run, attention)
            if self._places.gate is not None:
                mixed /= 1 + np.exp(-heads[run.rows, self._query_places + self._places.gate])
            out[run.rows] = mixed.reshape(len(mixed), -1)

    def _heads(self, qkv: np.ndarray) -> np.ndarray:
        return qkv.reshape(len(qkv), self._places.total, self._shape.head_dim)

    def _cells(self, cache: np.ndarray) -> np.ndarray:
        return cache.view(np.float32).reshape(len(cache), BLOCK_TOKENS, self._shape.kv_heads, 2, self._shape.head_dim)

    def _new_cells(
        self, keys: np.ndarray, values: np.ndarray, norms: HeadNorms | None, rotary: np.ndarray | None
    ) -> np.ndarray:
        """[tokens, kv_heads, (key, value), head_dim], as the cache gives them back."""
        if norms:
            keys = _head_norm(keys, norms.k_weight, norms)
            values = _head_norm(values, None, norms) if norms.values else values
        keys = rotate(keys, rotary)
        return round_cells(np.stack([keys, values], axis=2), self._shape.kv_bits)

    def _attention(self, queries: np.ndarray, cells: np.ndarray, run: Run, attention: AttentionParams) -> np.ndarray:
        """softmax(scale · q kᵀ) v over the positions that each query may see: [tokens, heads, head_dim]."""
        count, kv_heads, head_dim = len(queries), self._shape.kv_heads, self._shape.head_dim
        first = max(0, run.positions[0] - attention.window + 1) if attention.window else 0
        context = np.arange(first, run.positions[-1] + 1)
        cached = run.read(cells, context)
        keys, values = cached.transpose(2, 1, 0, 3)[:, :, None]  # each [kv_heads, 1, context, head_dim]
        grouped = queries.reshape(count, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
        growth = 1 + self._shape.query_growth * np.log1p(run.positions // self._shape.query_growth_period)

        distance = run.positions[:, None] - context
        causal = not (self._shape.bidirectional and run.decoding)
        hidden = causal & (distance < 0) | (distance >= (attention.window or np.inf))
        scores = (grouped * (attention.scale * growth[:, None]).astype(np.float32)) @ keys.swapaxes(-1, -2)
        np.copyto(scores, -np.inf, where=hidden)
        peak = scores.max(axis=-1, keepdims=True)
        scores -= peak
        weights = np.exp(scores, out=scores)
        mass = weights.sum(axis=-1, keepdims=True)
        if attention.sinks is not None:
            mass += np.exp(attention.sinks.reshape(kv_heads, -1, 1, 1) - peak)
        return (weights @ values / mass).transpose(2, 0, 1, 3).reshape(count, -1, head_dim)
