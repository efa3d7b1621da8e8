"""From the residual stream to logits, and to the outputs that callers ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.layouts import Array, Row
from tmcy.backend.pooling import PoolRun
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, HIDDEN_STATES, HOST_ROWS, NEW_REQUESTS, SAMPLED_STATES, SAMPLES, SLOTS
from tmcy.core.mirror import Mirror
from tmcy.core.request import OutputBuffers, OutputRanges
from tmcy.core.tensor_map import Key, TensorMap
from tmcy.models.transformer import LayerHooks, Transformer
from tmcy.runtime.phase import Phase, TransferSize

OVERFLOWED_SLOTS = Key[list[int]]("overflowed_slots")
"""DEL, from OutputProcessor: the slots whose outputs hold NaN or infinity."""


@dataclass
class _Outputs:
    ranges: OutputRanges
    buffers: OutputBuffers  # only the first rank has any
    written: int = 0  # a preempted sequence computes the positions before this again


class OutputProcessor:
    """Applies the final norm and the head to the tokens that sample.

    At UNPREP it fills each request's `OutputBuffers`. That is outside the step's graph, which their addresses
    would spoil. Other positions' logits pass through `logits` a bufferful at a time, so scoring a prompt of
    any length takes no more memory than a decode step. Every rank has a part in the logits.

    Attributes:
        logits: after FORWARD, its first rows belong to the step's samples.
    """

    def __init__(
        self, model: Transformer, ops: SamplingOps, history: Array, device: Device, arena: Arena, *, rows: int
    ) -> None:
        self._model, self._ops, self._history, self._device = model, ops, history, device
        self._normed = arena.empty((rows, model.residual.shape[1]), model.residual.dtype)
        self.logits = arena.empty((rows, model.padded_vocab), np.float32)
        self._overflowed = Mirror(device, arena, (len(history),))
        self._requests: dict[int, _Outputs] = {}

    def declare_transfers(self, phase: Phase) -> None:
        phase.declare_download(self._overflowed, TransferSize.WITH_OUTPUTS)

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            for slot, spec, state in env[NEW_REQUESTS]:
                if spec.output_ranges.bounds:
                    self._requests[slot] = _Outputs(spec.output_ranges, state.outputs)
                    env[COPY].stage(self._overflowed.device_address + 4 * slot, bytes(4))
        elif op is BatchOp.FORWARD and SAMPLED_STATES in env:
            self._project(env[SAMPLED_STATES], len(env[SAMPLES]))
        elif op is BatchOp.FORWARD:
            self._project(env[HIDDEN_STATES], len(env[SAMPLES]), env[SAMPLES])
        elif op is BatchOp.UNPREP:
            rows = [(row, self._requests[row.slot]) for row in env[HOST_ROWS]]
            for row, outputs in rows:  # first, since scoring overwrites the samples' logits
                self._write_sampled_logits(row, outputs)
            self._write_pooled(rows)
            for row, outputs in rows:
                self._write_hidden(row, outputs)
                self._write_layer([row], self._model.layers, self._model.residual)
                self._write_other_logits(row, outputs)
                outputs.written = max(outputs.written, row.end - max(0, row.samples - 1))  # a draft may be wrong
        elif op is BatchOp.DEL:
            left = [slot for slot in env[SLOTS] if self._requests.pop(slot, None)]
            env[OVERFLOWED_SLOTS] = [slot for slot in left if self._overflowed.host[slot]]

    def layer_hooks(self, rows: Sequence[Row]) -> LayerHooks:
        """For `Transformer.forward`: they write the hidden states of inner layers for the rows that want them."""
        wanting = [row for row in rows if row.slot in self._requests and self._requests[row.slot].buffers.layers]
        return {depth: partial(self._write_layer, wanting, depth) for depth in range(self._model.layers) if wanting}

    def _project(self, x: Array, rows: int, samples: Array | None = None) -> None:
        self._model.final_norm(x, out=self._normed[:rows], samples=samples)
        self._model.lm_head(self._normed[:rows], out=self.logits[:rows])

    def _check(self, slot: int, written: Array) -> None:
        self._device.flag_non_finite(written, out=self._overflowed.device[slot : slot + 1])

    def _write_sampled_logits(self, row: Row, outputs: _Outputs) -> None:
        """The very logits that the row's tokens were sampled from. Sampling checks them."""
        if outputs.buffers.logits and row.samples:
            logits = self.logits[row.sample : row.sample + row.samples, : self._model.vocab]
            self._device.copy(logits, out=outputs.buffers.logits.rows(row.end - row.samples, row.end))

    def _write_hidden(self, row: Row, outputs: _Outputs) -> None:
        if span := outputs.buffers.hidden:
            start, end = span.overlap(max(row.position, outputs.written), row.end)
            if start < end:
                self._model.final_norm(self._model.residual[row.tokens(start, end)], out=span.rows(start, end))
                self._check(row.slot, span.rows(start, end))

    def _write_layer(self, rows: Sequence[Row], depth: int, residual: Array) -> None:
        """The residual stream after `depth` layers. After all of them it gets the final norm, as in transformers."""
        for row in rows:
            outputs = self._requests[row.slot]
            if not (states := outputs.buffers.layers):
                continue
            start, end = max(row.position, outputs.written, states.start), min(row.end, states.end)
            for index in (index for index, each in enumerate(states.depths) if each == depth and start < end):
                x = residual[row.tokens(start, end)]
                out = states.array[index, start - states.start : end - states.start]
                if depth == self._model.layers:
                    self._model.final_norm(x, out=out)
                else:
                    self._device.copy(x, out=out)
                self._check(row.slot, out)

    def _write_pooled(self, rows: Sequence[tuple[Row, _Outputs]]) -> None:
        """A sum grows in the caller's array from step to step."""
        runs, to_score = [], []
        for row, outputs in rows:
            if not (pooled := outputs.buffers.pooled):
                continue
            start, end, params, vectors = pooled
            first, last = max(row.position, outputs.written, start), min(row.end, end)
            if first < last:
                place = row.tokens(first, last).start, last - first
                runs.append(PoolRun(row.slot, *place, first - start, end - start, params.normalize, vectors[0]))
                to_score += [(row.slot, vectors)] * (params.score and last == end)
        if runs:
            self._model.pool(runs, overflowed=self._overflowed.device)
        for slot, vectors in to_score:
            self._model.score_head(vectors)
            self._check(slot, vectors[-1])

    def _write_other_logits(self, row: Row, outputs: _Outputs) -> None:
        """Logits and scores for the row's positions that sample no token."""
        if not (bounds := OutputRanges(logits=outputs.ranges.logits, scores=outputs.ranges.scores).bounds):
            return
        first, last = max(row.position, outputs.written, bounds[0]), min(row.end - row.samples, bounds[1])
        for base in range(first, last, len(self.logits)):
            limit = min(base + len(self.logits), last)
            self._project(self._model.residual[row.tokens(base, limit)], limit - base)
            for span in filter(None, (outputs.buffers.logits, outputs.buffers.scores)):
                start, end = span.overlap(base, limit)
                if start >= end:
                    continue
                logits, out = self.logits[start - base : end - base], span.rows(start, end)
                if span is outputs.buffers.scores:
                    self._ops.score(logits, self._history[row.slot, start + 1 : end + 1], out=out)
                    out = out.view(np.float32)  # as floats, the entries' ids are finite
                else:
                    self._device.copy(logits[:, : self._model.vocab], out=out)
                self._check(row.slot, out)
