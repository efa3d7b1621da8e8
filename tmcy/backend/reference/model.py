"""A decoder's mathematics in float32. `ModelOps` says what each op does."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Experts, Linear, ModelShape, Norm
from tmcy.backend.layouts import PADDING, Array, StepPlan
from tmcy.backend.quantized import Quantized
from tmcy.backend.reference.streams import HostDriver, Queueing, queued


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


class ReferenceModelOps(Queueing):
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
