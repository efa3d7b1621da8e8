"""A decoder's mathematics in float32. `ModelOps` says what each op does."""

from __future__ import annotations

from typing import Any

import numpy as np

from tmcy.backend.layouts import PADDING, Array, StepPlan
from tmcy.backend.model_ops import (
    Activation,
    Addend,
    AddResidual,
    Epilogue,
    ExpertWeights,
    Gate,
    Gated,
    Linear,
    Norm,
    Normed,
    NormedSum,
    Operand,
    Routing,
    Store,
)
from tmcy.backend.quantized import Quantized
from tmcy.backend.reference.streams import HostDriver, Queueing, queued


def rms_norm(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return x
    gamma = np.float32(norm.offset) + (0 if norm.weight is None else norm.weight)
    return gamma * (x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(norm.eps)))


def _matrix(linear: Linear) -> np.ndarray:
    return linear.weight.arrays[0] if isinstance(linear.weight, Quantized) else linear.weight


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gated(x: Gated) -> np.ndarray:
    gate, activation = x.array[:, : x.width], x.activation
    up = x.array[:, x.width :] if x.ups is None else x.ups[:, x.first_up : x.first_up + x.width]
    if activation is Activation.CLAMPED_SWIGLU:
        gate = np.minimum(gate, 7)
        return gate * _sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    if activation is Activation.GELU_TANH:
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    return gate * _sigmoid(gate) * up


def _route(logits: np.ndarray, routing: Routing, selection_bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each token's experts and their weights, both [tokens, top_k]."""
    logits = logits * np.float32(routing.logit_scale)
    if routing.sigmoid:
        scores = _sigmoid(logits)
        merits = scores if selection_bias is None else scores + selection_bias
    else:
        scores, merits = np.exp(logits - logits.max(axis=1, keepdims=True)), logits
        scores /= scores.sum(axis=1, keepdims=True)
    if routing.top_groups < routing.groups:
        groups = merits.reshape(len(merits), routing.groups, routing.experts // routing.groups)
        places = np.argsort(np.argsort(-np.sort(groups)[..., -2:].sum(axis=-1), kind="stable"))
        merits = np.where((places < routing.top_groups)[..., None], groups, -np.inf).reshape(merits.shape)
    chosen = np.argsort(-merits, kind="stable")[:, : routing.top_k]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if routing.renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + np.float32(1e-20)
    return chosen, weights * np.float32(routing.scale)


class ReferenceModelOps(Queueing):
    """Like the GPU's, it computes the norm of an `AddResidual` at once, into one buffer.

    In strict mode, reading a `Normed` whose stream or buffer has changed since then is an error.
    """

    max_graph_tokens = 512

    def __init__(self, driver: HostDriver, vocab: int) -> None:
        super().__init__(driver)
        self._vocab = vocab
        self._normed: list[np.ndarray | None] = [None]

    @queued
    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array, first_id: int = 0) -> None:
        slots, positions, _ = plan.tokens.T
        real = slots != PADDING
        ids = history[slots[real], positions[real]].astype(np.int64)
        if self._driver.strict and not np.all((ids >= 0) & (ids < self._vocab)):
            raise IndexError("a token of the step has no id in its history")
        rows = ids - first_id
        held = (rows >= 0) & (rows < len(table))
        out[real] = np.where(held[:, None], table.take(rows, axis=0, mode="clip"), 0)
        out[~real] = np.nan

    @queued
    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        out[...] = rms_norm(x if samples is None else x[samples[:, 0]], norm)

    @queued
    def gather(self, x: Array, samples: Array, *, out: Array) -> None:
        out[...] = x[samples[:, 0]]

    @queued
    def scale(self, x: Array, factor: float, *, cap: float = 0.0) -> None:
        x *= np.float32(factor)
        if cap:
            x[...] = np.float32(cap) * np.tanh(x / np.float32(cap))

    def project(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: Addend = None) -> Operand:
        self._project(x, linear, epilogue, addend)
        return self._result(epilogue)

    def add_residual(self, y: Array | NormedSum, epilogue: AddResidual) -> Operand:
        self._add_residual(y, epilogue)
        return self._result(epilogue)

    def mix_experts(
        self,
        x: Normed,
        logits: Array,
        experts: ExpertWeights,
        shared: Array | None,
        plan: StepPlan,
        epilogue: Store | AddResidual,
    ) -> Operand:
        self._mix_experts(x, logits, experts, shared, plan, epilogue)
        return self._result(epilogue)

    @queued
    def _project(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: Addend) -> None:
        y = self._apply(inputs := self._evaluate(x), linear)
        if addend:
            addend(inputs, y)
        self._finish(y, epilogue)

    @queued
    def _add_residual(self, y: Array | NormedSum, epilogue: AddResidual) -> None:
        self._finish(sum(map(self._evaluate, y)) if isinstance(y, NormedSum) else y, epilogue)

    @queued
    def _mix_experts(
        self, x: Normed, logits: Array, experts: ExpertWeights, shared: Array | None, plan: StepPlan, epilogue: Epilogue
    ) -> None:
        inputs, count = self._evaluate(x), experts.routing.experts
        real = np.flatnonzero(plan.tokens[:, 0] != PADDING)
        chosen, weights = _route(logits[real, :count], experts.routing, experts.selection_bias)
        y = np.zeros_like(inputs)
        if experts.scales is not None:
            weights *= experts.scales[chosen]
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            gate_up = self._apply(inputs[real[tokens]], experts.gate_up, expert, count)
            answers = self._apply(_gated(Gated(gate_up, experts.activation)), experts.down, expert, count)
            y[real[tokens]] += weights[tokens, ranks, None] * answers
        if shared is not None:
            y += _sigmoid(logits[:, count, None]) * shared if experts.gates_shared else shared
        self._finish(y, epilogue)

    def _apply(self, x: np.ndarray, linear: Linear, expert: int = 0, experts: int = 1) -> np.ndarray:
        """With `experts`, the matrix stacks that many."""
        height = linear.weight.shape[0] // experts
        rows = slice(expert * height, (expert + 1) * height)
        y = self._multiply(x, _matrix(linear)[rows])
        return y if linear.bias is None else y + linear.bias[rows]

    def _multiply(self, x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return x @ matrix.T

    def _evaluate(self, x: Any) -> np.ndarray:
        if isinstance(x, Gated):
            return _gated(x)
        if not isinstance(x, Normed):
            return x
        if x.partial is None:
            return rms_norm(x.array, x.norm)
        if self._driver.strict and not np.array_equal(x.partial[0], rms_norm(x.array, x.norm), equal_nan=True):
            raise ValueError("a Normed is read after its stream has changed, or after a later AddResidual")
        return x.partial[0]

    def _finish(self, y: Array, epilogue: Epilogue) -> None:
        if isinstance(epilogue, AddResidual):
            epilogue.stream[...] += np.float32(epilogue.scale) * rms_norm(y, epilogue.post_norm)
            if epilogue.stream_scale is not None:
                epilogue.stream[...] *= epilogue.stream_scale
            if epilogue.norm:
                self._normed[0] = rms_norm(epilogue.stream, epilogue.norm)
        else:
            (epilogue.out if isinstance(epilogue, Store) else epilogue.memory)[:, : y.shape[1]] = y

    def _result(self, epilogue: Epilogue) -> Operand:
        if isinstance(epilogue, Store):
            return epilogue.out
        if isinstance(epilogue, Gate):
            return Gated(epilogue.memory, epilogue.activation)
        return Normed(epilogue.stream, epilogue.norm, self._normed) if epilogue.norm else epilogue.stream
