"""`SamplingOps` on the GPU: launches cuda/sampling/."""

from __future__ import annotations

from typing import Any

import numpy as np

from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.variants import LOGPROBS, POSITIONS, RULES, SAMPLE
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array, SlotState, StepPlan
from tmcy.backend.rounding import ceil_div

CHUNK = 128  # logits to a chunk, as in select.cuh
SLICE = 4096  # logits to a block, in the kernels that spread a row over the GPU
ROW_THREADS = 512


def _slots(samples: Array, state: SlotState) -> dict[str, Any]:
    return {
        "samples": samples,
        "history": state.history,
        "settings": state.settings,
        "rules": state.rules,
        "prefixes": state.prefixes,
        "history_stride": state.history.shape[1],
    }


class CudaSamplingOps:
    def __init__(self, launcher: Launcher, vocab: int, arena: Arena, max_rows: int) -> None:
        launcher.load([POSITIONS, RULES, SAMPLE, LOGPROBS])
        self._kernel, self._vocab = launcher.kernel, vocab
        chunks = ceil_div(vocab, CHUNK)
        self._slices = ceil_div(vocab, SLICE)
        self._row_bytes = 8 * chunks
        self._maxima = arena.empty((max_rows, chunks), np.int32)
        self._summaries = arena.empty((max_rows, chunks, 2), np.int32)

    def derive_positions(self, rows: Array, state: SlotState, *, samples: Array, plan: StepPlan | None) -> None:
        self._kernel(POSITIONS, "derive_positions")(
            (len(rows),),
            128,
            overlap=False,
            rows=rows,
            lengths=state.lengths,
            settings=state.settings,
            samples=samples,
            tokens=plan and plan.tokens,
            decode_work=plan and plan.decode_work,
        )

    def process(self, logits: Array, samples: Array, state: SlotState, masks: Array | None, *, out: Array) -> None:
        if out.shape[1] != logits.shape[1]:
            raise ValueError(f"logits of shape {logits.shape} cannot be processed into {out.shape}")
        self._kernel(RULES, "process")(
            (self._slices, len(samples)),
            256,
            logits=logits,
            masks=masks,
            out=out,
            vocab=self._vocab,
            stride=logits.shape[1],
            **_slots(samples, state),
        )

    def sample(
        self,
        logits: Array,
        samples: Array,
        state: SlotState,
        *,
        sampled: Array,
        cutoffs: Array,
        all_cutoffs: bool = True,
    ) -> None:
        if len(samples) > len(self._maxima):
            raise ValueError(f"a step has {len(samples)} rows to sample; there is room for {len(self._maxima)}")
        fields: dict[str, Any] = _slots(samples, state) | {
            "logits": logits,
            "maxima": self._maxima,
            "summaries": self._summaries,
            "sampled": sampled,
            "cutoffs": cutoffs,
            "all_cutoffs": all_cutoffs,
            "vocab": self._vocab,
            "stride": logits.shape[1],
        }
        self._kernel(SAMPLE, "scan_logits")((self._slices, len(samples)), 256, **fields)
        self._kernel(SAMPLE, "sample")((len(samples),), ROW_THREADS, shared_bytes=self._row_bytes, **fields)

    def commit(self, samples: Array, state: SlotState, *, sampled: Array) -> None:
        self._kernel(RULES, "commit")(
            (len(samples),), 32, sampled=sampled, lengths=state.lengths, rows=len(samples), **_slots(samples, state)
        )

    def logprobs(
        self,
        raw: Array,
        processed: Array,
        samples: Array,
        state: SlotState,
        sampled: Array,
        cutoffs: Array,
        *,
        out: Array,
    ) -> None:
        self._kernel(LOGPROBS, "logprobs")(
            (len(samples),),
            ROW_THREADS,
            shared_bytes=self._row_bytes,
            raw=raw,
            processed=processed,
            sampled=sampled,
            cutoffs=cutoffs,
            out=out,
            vocab=self._vocab,
            raw_stride=raw.shape[1],
            processed_stride=processed.shape[1],
            **_slots(samples, state),
        )

    def score(self, logits: Array, targets: Array, *, out: Array) -> None:
        self._kernel(LOGPROBS, "score")(
            (len(out),),
            ROW_THREADS,
            shared_bytes=self._row_bytes,
            logits=logits,
            targets=targets,
            out=out,
            vocab=self._vocab,
            stride=logits.shape[1],
            count=out.shape[1] - 1,
        )
