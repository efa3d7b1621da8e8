"""From the residual stream to logits, and to the outputs that callers ask for."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.layouts import Array
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import HIDDEN_STATES, PLAN, SLOTS
from tmcy.core.tensor_map import TensorMap
from tmcy.models.keys import CHUNKS, TAPS, Chunk, Taps
from tmcy.models.transformer import Transformer


class OutputProcessor:
    """Applies the final norm and the head to the tokens that draw.

    At UNPREP it fills each request's `Taps`. That is outside the step's graph, which their addresses would spoil.
    Other positions' logits pass through `logits` a bufferful at a time, so scoring a prompt of any
    length takes no more memory than a decode step. Every rank has a part in the logits; only the
    leading one writes to the taps.

    Attributes:
        logits: after FORWARD, its first rows belong to the plan's samples.
    """

    def __init__(
        self,
        model: Transformer,
        sampling_ops: SamplingOps,
        history: Array,
        device: Device,
        arena: Arena,
        *,
        rows: int,
        leads: bool,
    ) -> None:
        self._model, self._sampling_ops, self._history, self._device = model, sampling_ops, history, device
        self._leads, self._vocab = leads, model.vocab
        self._normed = arena.empty((rows, model.residual.shape[1]), model.residual.dtype)
        self.logits = arena.empty((rows, model.padded_vocab), np.float32)
        self._taps: dict[int, Taps] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._taps.update(env[TAPS])
        elif op is BatchOp.FORWARD and len(samples := env[PLAN].samples):
            self._project(env[HIDDEN_STATES], len(samples), samples)
        elif op is BatchOp.UNPREP:
            tapped = [(chunk, self._taps[chunk.slot]) for chunk in env[CHUNKS] if chunk.slot in self._taps]
            for chunk, taps in tapped:  # first, since scoring overwrites the samples' logits
                self._write_drawn(chunk, taps)
            for chunk, taps in tapped:
                self._write_hidden(env[HIDDEN_STATES], chunk, taps)
                self._write_undrawn(env[HIDDEN_STATES], chunk, taps)
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._taps.pop(slot, None)

    def _project(self, x: Array, rows: int, samples: Array | None = None) -> None:
        self._model.final_norm(x, out=self._normed[:rows], samples=samples)
        self._model.lm_head(self._normed[:rows], out=self.logits[:rows])

    def _write_drawn(self, chunk: Chunk, taps: Taps) -> None:
        """The very row of logits that the chunk's draw came from."""
        if taps.logits and chunk.sample >= 0 and self._leads:
            row = self.logits[chunk.sample : chunk.sample + 1, : self._vocab]
            self._device.copy(row, out=taps.logits.rows(chunk.end - 1, chunk.end))

    def _write_hidden(self, x: Array, chunk: Chunk, taps: Taps) -> None:
        if taps.hidden and self._leads:
            start, end = taps.hidden.overlap(chunk.tapped, chunk.end)
            if start < end:
                self._model.final_norm(x[chunk.tokens(start, end)], out=taps.hidden.rows(start, end))

    def _write_undrawn(self, x: Array, chunk: Chunk, taps: Taps) -> None:
        """Logits and scores for the chunk's positions that draw no token."""
        spans = [span for span in (taps.logits, taps.scores) if span]
        if not spans:
            return
        first = max(chunk.tapped, min(span.start for span in spans))
        last = min(chunk.end - (chunk.sample >= 0), max(span.end for span in spans))
        for base in range(first, last, len(self.logits)):
            limit = min(base + len(self.logits), last)
            self._project(x[chunk.tokens(base, limit)], limit - base)
            for span in spans:
                start, end = span.overlap(base, limit)
                if start >= end or not self._leads:
                    continue
                logits, out = self.logits[start - base : end - base], span.rows(start, end)
                if span is taps.scores:
                    self._sampling_ops.score(logits, self._history[chunk.slot, start + 1 : end + 1], out=out)
                else:
                    self._device.copy(logits[:, : self._vocab], out=out)
