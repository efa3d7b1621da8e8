"""A decoder's mathematics in float32. `ModelOps` says what each op does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tmcy.backend.interface import Attention, Experts, Linear, ModelShape, Norm, Rope
from tmcy.backend.layouts import BLOCK_TOKENS, PADDING, PREFILL_TILE, Array, SplitPolicy, StepPlan
from tmcy.backend.quantized import Quantized
from tmcy.backend.reference.quantization import round_cells
from tmcy.backend.reference.streams import HostDriver, Queueing, queued
from tmcy.backend.rounding import ceil_div

_KEYS, _VALUES = 0, 1


class _Run(NamedTuple):
    """Consecutive tokens of one sequence: their rows in the step, their positions, and its blocks."""

    rows: slice
    positions: np.ndarray
    blocks: np.ndarray


def _rms_norm(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return x
    return norm.weight * (x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(norm.eps)))


def _matrix(linear: Linear) -> np.ndarray:
    return linear.weight.arrays[0] if isinstance(linear.weight, Quantized) else linear.weight


def _apply(x: np.ndarray, linear: Linear) -> np.ndarray:
    y = x @ _matrix(linear).T
    return y if linear.bias is None else y + linear.bias


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gated(x: np.ndarray, gate_up: Linear) -> np.ndarray:
    gate, up = np.split(_apply(x, gate_up), 2, axis=-1)
    return gate * _sigmoid(gate) * up


def _rotate(heads: np.ndarray, rotary: np.ndarray) -> np.ndarray:
    """Turn [tokens, heads, head_dim] by [tokens, head_dim / 2, (cos, sin)]."""
    cos, sin = rotary[:, None, :, 0], rotary[:, None, :, 1]
    low, high = np.split(heads, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def _run(plan: StepPlan, token: int, position: int, table: int, count: int) -> _Run:
    if not 0 < count <= PREFILL_TILE:
        raise ValueError(f"a work item of {count} tokens")
    end = position + count
    blocks = plan.blocks[table : table + ceil_div(end, BLOCK_TOKENS)]
    return _Run(slice(token, token + count), np.arange(position, end), blocks)


class ReferenceModelOps(Queueing):
    split_policy = SplitPolicy(items=8, min_blocks=1)  # splits change nothing here, but the planner gets exercise
    max_graph_tokens = 512

    def __init__(self, driver: HostDriver, shape: ModelShape) -> None:
        super().__init__(driver)
        self._shape = shape

    @queued
    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array, first_id: int = 0) -> None:
        slots, positions, _ = plan.tokens.T
        real = slots != PADDING
        rows = history[slots[real], positions[real]].astype(np.int64) - first_id
        if self._driver.strict and not np.all((rows + first_id >= 0) & (rows + first_id < self._shape.vocab)):
            raise IndexError("a token of the step has no id in its history")
        held = (rows >= 0) & (rows < len(table))
        out[real] = np.where(held[:, None], table.take(rows, axis=0, mode="clip"), 0)
        out[~real] = np.nan

    @queued
    def rotary(self, plan: StepPlan, rope: Rope, *, out: Array) -> None:
        _, positions, lengths = plan.tokens.T
        frequencies = rope.frequencies
        if rope.dynamic_factor:
            stretch = rope.dynamic_factor * (np.maximum(lengths / rope.dynamic_length, 1) - 1) + 1
            exponents = -2 * np.arange(len(frequencies)) / (self._shape.head_dim - 2)
            frequencies = (frequencies * stretch[:, None] ** exponents).astype(np.float32)
        angles = positions[:, None].astype(np.float32) * frequencies
        out[..., 0] = rope.amplitude * np.cos(angles)
        out[..., 1] = rope.amplitude * np.sin(angles)

    @queued
    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        out[...] = _rms_norm(x if samples is None else x[samples[:, 0]], norm)

    @queued
    def project(self, x: Array, linear: Linear, *, out: Array, norm: Norm | None = None) -> None:
        out[:, : linear.weight.shape[0]] = _apply(_rms_norm(x, norm), linear)

    @queued
    def gated_project(self, x: Array, gate_up: Linear, *, norm: Norm, out: Array, down: Linear | None = None) -> None:
        out[...] = _gated(_rms_norm(x, norm), gate_up)

    @queued
    def add_projection(self, x: Array, linear: Linear, *, into: Array, next_norm: Norm | None = None) -> None:
        into += _apply(x, linear)

    @queued
    def add_experts(
        self,
        x: Array,
        experts: Experts,
        plan: StepPlan,
        *,
        norm: Norm,
        next_norm: Norm | None = None,
        replace: bool = False,
    ) -> None:
        real, count = plan.tokens[:, 0] != PADDING, self._shape.experts
        inputs = _rms_norm(x[real], norm)
        logits = _apply(inputs, experts.router)
        chosen = np.argsort(-logits[:, :count], kind="stable")[:, : self._shape.experts_per_token]
        shares = np.exp(logits[:, :count] - logits[:, :count].max(axis=1, keepdims=True))
        shares /= (np.take_along_axis(shares, chosen, 1) if experts.renormalize else shares).sum(axis=1, keepdims=True)

        mixture = np.zeros_like(inputs)
        gate_ups, downs = np.split(_matrix(experts.gate_up), count), np.split(_matrix(experts.down), count)
        for expert in np.unique(chosen):
            tokens = (chosen == expert).any(axis=1)
            answers = _gated(inputs[tokens], Linear(gate_ups[expert])) @ downs[expert].T
            mixture[tokens] += shares[tokens, expert, None] * answers
        if experts.shared:
            gate_up, down = experts.shared
            mixture += _sigmoid(logits[:, count, None]) * _apply(_gated(inputs, gate_up), down)
        x[real] = mixture if replace else x[real] + mixture

    @queued
    def attend(
        self, qkv: Array, attention: Attention, rotary: Array, cache: Array, plan: StepPlan, *, out: Array
    ) -> None:
        queries, keys, values = self._split_heads(qkv, attention.interleaved)
        queries = _rotate(_rms_norm(queries, attention.q_norm), rotary)
        keys = _rotate(_rms_norm(keys, attention.k_norm), rotary)
        cells = cache.reshape(len(cache), self._shape.kv_heads, 2, BLOCK_TOKENS, self._shape.head_dim)

        def write(run: _Run) -> None:
            blocks, offsets = run.blocks[run.positions // BLOCK_TOKENS], run.positions % BLOCK_TOKENS
            cells[blocks, :, _KEYS, offsets] = round_cells(keys[run.rows], self._shape.kv_bits)
            cells[blocks, :, _VALUES, offsets] = round_cells(values[run.rows], self._shape.kv_bits)

        def read(run: _Run) -> None:
            out[run.rows] = self._attention(queries[run.rows], cells, run, attention)

        prefills = [_run(plan, *item) for item in plan.prefill_work.tolist() if item[-1]]
        decodes = [
            _run(plan, token, position, table, 1)
            for token, position, table, split, splits in plan.decode_work.tolist()
            if splits and split == 0
        ]
        if self._driver.strict:  # kernels may overwrite the rest of a sequence's last block
            for run in prefills + decodes:
                cells[run.blocks[-1], :, :, run.positions[-1] % BLOCK_TOKENS + 1 :] = np.nan
        for run in prefills:
            write(run)
        for run in prefills:
            read(run)
        for run in decodes:
            write(run)
            read(run)

    def _split_heads(self, qkv: np.ndarray, interleaved: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Queries, keys and values, each [tokens, heads, head_dim]."""
        tokens, heads, kv_heads, head_dim = len(qkv), self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        if interleaved:
            groups = qkv.reshape(tokens, kv_heads, heads // kv_heads + 2, head_dim)
            return groups[:, :, :-2].reshape(tokens, heads, head_dim), groups[:, :, -2], groups[:, :, -1]
        flat = qkv.reshape(tokens, heads + 2 * kv_heads, head_dim)
        return flat[:, :heads], flat[:, heads : heads + kv_heads], flat[:, heads + kv_heads :]

    def _attention(self, queries: np.ndarray, cells: np.ndarray, run: _Run, attention: Attention) -> np.ndarray:
        """softmax(scale · q kᵀ) v over the positions that each query may see."""
        count, kv_heads, head_dim = len(queries), self._shape.kv_heads, self._shape.head_dim
        first = max(0, run.positions[0] - attention.window + 1) if attention.window else 0
        context = np.arange(first, run.positions[-1] + 1)
        cached = cells[run.blocks[context // BLOCK_TOKENS], :, :, context % BLOCK_TOKENS]
        keys, values = cached.transpose(2, 1, 0, 3)[:, :, None]  # each [kv_heads, 1, context, head_dim]
        grouped = queries.reshape(count, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)

        distance = run.positions[:, None] - context
        hidden = (distance < 0) | (distance >= (attention.window or np.inf))
        scores = (grouped * np.float32(attention.scale)) @ keys.swapaxes(-1, -2)
        np.copyto(scores, -np.inf, where=hidden)
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        mixed = weights @ values / weights.sum(axis=-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1)
