"""Gated DeltaNet in float32, one token at a time. `DeltaNetOps` says what it does."""

from __future__ import annotations

import math

import numpy as np

from tmcy.backend.deltanet import L2_EPS, DeltaNetMemory, DeltaNetParams, DeltaNetShape
from tmcy.backend.layouts import BLOCK_TOKENS, Array, StepPlan
from tmcy.backend.reference.streams import HostDriver, Queueing, queued
from tmcy.backend.rounding import round_up


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + L2_EPS)


def _columns(starts: np.ndarray, size: int) -> np.ndarray:
    return (starts.reshape(-1, 1) + np.arange(size)).ravel()


class ReferenceDeltaNetOps(Queueing):
    """A state is S for each head, and then the latest inputs [taps - 1, channels].

    A token in the journal is its inputs, each head's decay, and each head's β.
    """

    def __init__(self, driver: HostDriver, shape: DeltaNetShape) -> None:
        super().__init__(driver)
        self._shape = shape
        self._memory_shape = shape.value_heads, shape.key_dim, shape.value_dim
        self._size = math.prod(self._memory_shape) + (shape.taps - 1) * shape.channels
        self._entry_size = shape.channels + 2 * shape.value_heads
        self.state_bytes, self.journal_bytes = round_up(4 * self._size, 16), round_up(4 * self._entry_size, 16)

    @queued
    def mix(
        self,
        projected: Array,
        gates: Array,
        params: DeltaNetParams,
        memory: DeltaNetMemory,
        plan: StepPlan,
        *,
        out: Array,
    ) -> None:
        shape, places = self._shape, self._shape.places(gates.shape[1])
        key_heads = np.arange(shape.key_heads)
        queries = _columns(key_heads * places.key_stride, shape.key_dim)
        values = _columns(key_heads * places.value_stride, shape.group * shape.value_dim)
        channels = np.concatenate([queries, queries + places.key, values + places.value])
        bs = _columns(key_heads * places.b_stride, shape.group)

        for token, _, table, count, _, sample in plan.recurrent_work.tolist():
            if not count:
                continue
            rows = slice(token, token + count)
            beta = _sigmoid(gates[rows, bs])
            decay = np.exp(-np.exp(params.a_log) * np.logaddexp(0, gates[rows, bs + places.a] + params.dt_bias))
            entries = np.concatenate([projected[rows, channels], decay, beta], axis=1)
            if has_drafts := sample >= 0 and count > 1:
                self._journal(memory)[sample : sample + count] = entries
            o = self._recur(entries, params, memory.states, plan, token, table, save=not has_drafts)
            normed = params.norm_weight * o / np.sqrt(np.square(o).mean(axis=-1, keepdims=True) + params.eps)
            z = projected[rows, values + places.z]
            out[rows] = normed.reshape(count, -1) * z * _sigmoid(z)

    @queued
    def commit(self, params: DeltaNetParams, memory: DeltaNetMemory, plan: StepPlan, lengths: Array) -> None:
        for token, _, table, count, _, sample in plan.recurrent_work.tolist():
            if sample >= 0 and count > 1:
                slot, position, _ = plan.tokens[token]
                entries = self._journal(memory)[sample:][: max(1, lengths[slot] - 1 - position)]
                self._recur(entries, params, memory.states, plan, token, table, save=True)

    def _recur(
        self,
        entries: Array,
        params: DeltaNetParams,
        states: Array,
        plan: StepPlan,
        token: int,
        table: int,
        *,
        save: bool,
    ) -> np.ndarray:
        """Sᵀq for a sequence's tokens from `token` on, given as the journal has them."""
        shape, position = self._shape, plan.tokens[token, 1]
        new, decay, beta = np.split(entries, [shape.channels, shape.channels + shape.value_heads], axis=1)
        memory, earlier = self._read(states, plan.blocks, table, position)
        inputs = np.concatenate([earlier, new])
        q, k, v = self._convolve(inputs, params.conv)
        o = np.empty_like(v)
        for i in range(len(entries)):
            memory *= decay[i, :, None, None]
            delta = beta[i, :, None, None] * (v[i, :, None] - k[i, :, None] @ memory)
            memory += k[i, :, :, None] * delta
            o[i] = (q[i, :, None] @ memory)[:, 0]
            block = plan.blocks[table + (position + i) // BLOCK_TOKENS]
            if save and (i == len(entries) - 1 or (position + i + 1) % BLOCK_TOKENS == 0 and block >= 0):
                self._state(states, block)[:] = np.concatenate([memory.ravel(), inputs[i + 1 : i + shape.taps].ravel()])
        return o

    def _journal(self, memory: DeltaNetMemory) -> np.ndarray:
        return memory.journal.view(np.float32)[:, : self._entry_size]

    def _state(self, states: Array, block: int) -> np.ndarray:
        if block < 0:
            raise ValueError("a sequence has no block for the state that it starts from or ends with")
        return states[block].view(np.float32)[: self._size]

    def _read(self, states: Array, blocks: Array, table: int, position: int) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the state before `position`."""
        state = np.zeros(self._size, np.float32)
        if position:
            state[:] = self._state(states, blocks[table + (position - 1) // BLOCK_TOKENS])
        memory, inputs = np.split(state, [math.prod(self._memory_shape)])
        return memory.reshape(self._memory_shape), inputs.reshape(self._shape.taps - 1, self._shape.channels)

    def _convolve(self, inputs: np.ndarray, conv: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each value head's queries, keys and values, [tokens, heads, size], from inputs that start taps - 1 early."""
        shape, count = self._shape, len(inputs) - self._shape.taps + 1
        y = np.sum([inputs[tap : tap + count] * conv[:, 0, tap] for tap in range(shape.taps)], axis=0)
        keys = shape.key_heads * shape.key_dim
        q, k, v = np.split(y * _sigmoid(y), [keys, 2 * keys], axis=1)
        q, k = (_unit(x.reshape(count, shape.key_heads, -1)).repeat(shape.group, axis=1) for x in (q, k))
        return q * shape.key_dim**-0.5, k, v.reshape(count, shape.value_heads, -1)
