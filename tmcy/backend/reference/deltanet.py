"""Gated DeltaNet in float32, one token at a time. `DeltaNetOps` says what it does."""

from __future__ import annotations

import math

import numpy as np

from tmcy.backend.deltanet import L2_EPS, DeltaNetParams, DeltaNetShape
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
    """A state is S for each head, and then the latest inputs [taps - 1, channels]."""

    def __init__(self, driver: HostDriver, shape: DeltaNetShape) -> None:
        super().__init__(driver)
        self._shape = shape
        self._memory_shape = shape.value_heads, shape.key_dim, shape.value_dim
        self._size = math.prod(self._memory_shape) + (shape.taps - 1) * shape.channels
        self.state_bytes = round_up(4 * self._size, 16)

    @queued
    def mix(
        self, projected: Array, gates: Array, params: DeltaNetParams, states: Array, plan: StepPlan, *, out: Array
    ) -> None:
        shape, places = self._shape, self._shape.places(gates.shape[1])
        key_heads = np.arange(shape.key_heads)
        queries = _columns(key_heads * places.key_stride, shape.key_dim)
        values = _columns(key_heads * places.value_stride, shape.group * shape.value_dim)
        channels = np.concatenate([queries, queries + places.key, values + places.value])
        bs = _columns(key_heads * places.b_stride, shape.group)

        for token, position, table, count, *_ in plan.recurrent_work.tolist():
            if not count:
                continue
            rows = slice(token, token + count)
            beta = _sigmoid(gates[rows, bs])
            decay = np.exp(-np.exp(params.a_log) * np.logaddexp(0, gates[rows, bs + places.a] + params.dt_bias))
            memory, earlier = self._read(states, plan.blocks, table, position)
            inputs = np.concatenate([earlier, projected[rows, channels]])
            q, k, v = self._convolve(inputs, params.conv)

            o = np.empty_like(v)
            for i in range(count):
                memory *= decay[i, :, None, None]
                delta = beta[i, :, None, None] * (v[i, :, None] - k[i, :, None] @ memory)
                memory += k[i, :, :, None] * delta
                o[i] = (q[i, :, None] @ memory)[:, 0]
                block = plan.blocks[table + (position + i) // BLOCK_TOKENS]
                if i == count - 1 or (position + i + 1) % BLOCK_TOKENS == 0 and block >= 0:
                    state = np.concatenate([memory.ravel(), inputs[i + 1 : i + shape.taps].ravel()])
                    self._state(states, block)[:] = state

            normed = params.norm_weight * o / np.sqrt(np.square(o).mean(axis=-1, keepdims=True) + params.eps)
            z = projected[rows, values + places.z]
            out[rows] = normed.reshape(count, -1) * z * _sigmoid(z)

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
