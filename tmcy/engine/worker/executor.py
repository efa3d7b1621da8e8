"""The Python side of a step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tmcy.backend.interface import Arena, Device, Handle
from tmcy.backend.layouts import StepPlan
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, PLAN, SLOTS
from tmcy.core.mirror import Mirror
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.frontend.ledger import Ledger
from tmcy.engine.frontend.request import Request, Work
from tmcy.engine.ranks.lockstep import Groups
from tmcy.engine.worker.limits import Limits
from tmcy.generation.keys import FAILED_SLOTS, FEATURES, GUIDED_ROWS, NEWCOMERS, Features, Grammars, Newcomer
from tmcy.generation.recipe import MAX_RECIPE_BYTES
from tmcy.models.keys import CHUNKS, EMBEDDINGS, TAPS, Chunk
from tmcy.models.language_model import LanguageModel
from tmcy.models.weights.model_weights import ModelWeights
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.batch_table import BatchTable
from tmcy.runtime.phase import Phase
from tmcy.runtime.planner import Planner

_SPARE_STAGING = 1 << 20
"""Bytes of newcomers' state that one step can upload, beyond those of the largest request."""


class Source(Protocol):
    """Where newcomers and interruptions come from: see `Engine`."""

    def take(self, count: int, nbytes: int) -> list[Request]: ...

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]: ...


class Launch(NamedTuple):
    """A step's shape, and which of its kernels to queue."""

    tokens: int
    decode_items: int
    prefill_items: int
    samples: int
    model: bool
    sampling: bool
    processed: bool
    logprobs: bool
    guided: bool


class ModelExecutor:
    """Owns the model, the streams, the phases and the graphs, and answers the calls of `StepLoop`.

    They come on the engine's thread, with the compute stream current.
    """

    def __init__(
        self,
        source: Source,
        weights: ModelWeights,
        device: Device,
        arena: Arena,
        grammars: Grammars,
        limits: Limits,
        groups: Groups,
    ) -> None:
        self._source, self._device, self._config = source, device, weights.config
        self.model = LanguageModel(
            weights,
            device,
            arena,
            grammars,
            max_tokens=limits.max_tokens,
            max_batch_size=limits.max_batch_size,
            session_len=limits.session_len,
            phases=limits.phases,
            tp_group=groups.control,
            data_group=groups.data,
        )
        split = self.model.split_policy
        self.table = BatchTable(limits.max_batch_size)
        self.planner = Planner(
            self.table,
            limits.max_tokens,
            limits.session_len,
            split.items,
            split.min_blocks,
            self.model.max_graph_tokens,
        )
        self._streams = _, self.compute_stream, _ = [device.stream() for _ in range(3)]
        self._plans = [Mirror(device, arena, (self.planner.capacity,)) for _ in range(limits.phases)]
        self.phases = [self._make_phase(index, limits) for index in range(limits.phases)]
        self._graphs: list[Handle] = []

    def admit(self, phase: int) -> None:
        """ADD as many waiting requests as there is room for. This never gives up the GIL."""
        copy = self.phases[phase].uploads
        newcomers, embeddings, taps = [], {}, {}
        for request in self._source.take(self.table.vacancies, copy.room):
            ledger, work = request.ledger, request.work
            assert work is not None
            slot = self._seat(ledger, work)
            newcomers.append(Newcomer(slot, work.prompt.ids, work.prompt.device_ids, work.recipe, work.guide))
            if work.prompt.embeddings:
                embeddings[slot] = work.prompt.embeddings
            if ledger.taps and ledger.taps.spans:
                taps[slot] = ledger.taps
        env = TensorMap({COPY: copy, NEWCOMERS: newcomers, EMBEDDINGS: embeddings, TAPS: taps})
        self.model.run(BatchOp.ADD, phase, env)

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return self._source.agree(endings)

    def capture(self, phase: int, launch: tuple) -> int:
        self._graphs.append(self._device.capture(partial(self.launch, phase, launch, ())))
        return self._graphs[-1].ptr

    def launch(self, phase: int, launch: tuple, chunks: Sequence[tuple[int, ...]]) -> None:
        step = Launch(*launch)
        env = TensorMap()
        env[PLAN] = StepPlan(*Planner.views(self._plans[phase].device, *step[:4]))
        env[CHUNKS] = [Chunk(*chunk) for chunk in chunks]
        env[FEATURES] = Features(step.processed, step.logprobs, step.guided)
        if step.model:
            self.model.run(BatchOp.PREPARE, phase, env)
            self.model.run(BatchOp.FORWARD, phase, env)
        if step.sampling:
            self.model.generate(phase, env)

    def tap(self, phase: int, chunks: Sequence[tuple[int, ...]]) -> None:
        self.model.run(BatchOp.UNPREP, phase, TensorMap({CHUNKS: [Chunk(*chunk) for chunk in chunks]}))

    def constrain(self, phase: int, rows: list[tuple[int, int]]) -> list[int]:
        env = TensorMap({COPY: self.phases[phase].uploads, GUIDED_ROWS: rows})
        self.model.run(BatchOp.SETUP, phase, env)
        return env[FAILED_SLOTS]

    def release(self, slots: list[int]) -> None:
        self.model.run(BatchOp.DEL, -1, TensorMap({SLOTS: slots}))

    def abort(self) -> None:
        """From any thread: stop the device waiting for other ranks."""
        if self.model.collectives:
            self.model.collectives.abort()

    def close(self) -> None:
        """Wait for the streams, on which only a loop that has failed leaves work, and drop the graphs."""
        try:
            event = self._device.event()
            for stream in self._streams:
                self._device.driver.record(event.ptr, stream.ptr)
                self._device.driver.synchronize(event.ptr)
        finally:
            self._graphs.clear()
        if self.model.collectives:
            self.model.collectives.close()

    def _seat(self, ledger: Ledger, work: Work) -> int:
        prompt, recipe = work.prompt, work.recipe
        tapped = {}
        if ledger.taps and (spans := ledger.taps.spans):
            tapped = {"tapped_from": min(span.start for span in spans), "tapped_until": max(span.end for span in spans)}
        return self.table.add(
            ledger.progress,
            prompt.keys,
            max_length=recipe.max_length,
            space=work.space.id,
            variant=self._config.cache_variant(prompt.length),
            transient=work.space.transient,
            resumed=work.space.resumed,
            logprobs=recipe.logprob_entries,
            processed=recipe.processed,
            guided=recipe.guided,
            patched_until=prompt.embeddings[-1].end if prompt.embeddings else 0,
            **tapped,
        )

    def _make_phase(self, index: int, limits: Limits) -> Phase:
        device, sampling = self._device, self.model.generation.sampling
        staging = device.pinned((4 * limits.session_len + MAX_RECIPE_BYTES + _SPARE_STAGING,), np.uint8)
        plan, draws, logprobs = (
            (mirror.host.reshape(-1), mirror.device_address)
            for mirror in (self._plans[index], sampling.draws[index], sampling.logprobs[index])
        )
        return Phase(
            index,
            device.driver,
            BatchCopy(device.driver, staging),
            streams=self._streams,
            events=[device.event() for _ in range(3)],
            plan=plan,
            draws=draws,
            logprobs=logprobs,
        )
