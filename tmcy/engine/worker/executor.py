"""The Python side of a step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tmcy.backend.interface import Arena, Device, Handle
from tmcy.backend.layouts import Row, SharedPrefixes, SplitPolicy, StepPlan
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, DRAFTS, HAS_OUTPUTS, HOST_ROWS, NEW_REQUESTS, PLANS, ROWS, SAMPLES, SLOTS, NewRequest
from tmcy.core.mirror import Mirror
from tmcy.core.request import RequestState
from tmcy.core.sampling_params import MAX_PACKED_BYTES
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.worker.cache_layout import CacheLayout
from tmcy.engine.worker.limits import Limits
from tmcy.engine.worker.weight_store import WeightStore
from tmcy.generation.guided_decoding import Grammars
from tmcy.generation.keys import FAILED_SLOTS, FEATURES, HAS_OTHER_ROWS, LATE_SLOTS, Features
from tmcy.models.language_model import LanguageModel
from tmcy.models.lora.selector import HAS_ADAPTERS
from tmcy.models.output_processor import OVERFLOWED_SLOTS
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.planner import Planner
from tmcy.runtime.shared_prefixes import SharedPrefixFinder

_SPARE_STAGING = 1 << 20
"""Bytes of new requests' state that one step can upload, beyond those of the largest request."""

Record = dict[str, Any]
"""One of the runtime's structs, by field name."""


class Source(Protocol):
    """Where new requests and interruptions come from: see `Engine`."""

    def take(self, count: int, nbytes: int) -> list[RequestState]: ...

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]: ...


class RankGroups(NamedTuple):
    """The ranks that share a model, once for each user: the engine's thread, the collectives and the watchdog."""

    control: HostComm
    data: HostComm
    watch: HostComm


class ModelExecutor:
    """Owns the model, the streams, the plans and the graphs, and answers the calls of `StepLoop`.

    They come on the engine's thread, with the compute stream current.
    """

    def __init__(
        self,
        source: Source,
        store: WeightStore,
        device: Device,
        arena: Arena,
        grammars: Grammars,
        limits: Limits,
        groups: RankGroups,
    ) -> None:
        self._source, self._device = source, device
        self.model = LanguageModel(
            store.weights,
            device,
            arena,
            grammars,
            max_tokens=limits.max_tokens,
            max_batch_size=limits.max_batch_size,
            session_len=limits.session_len,
            phases=limits.phases,
            tp_group=groups.control,
            data_group=groups.data,
            max_samples=limits.max_samples,
            speculation=store.speculation,
            draft_weights=store.draft_weights,
        )
        transformer, self.batch = self.model.transformer, self.model.generation.batch
        self._collectives = transformer.collectives
        self.cache_layout = CacheLayout(self.model.cache_specs)
        split = SplitPolicy.common([model.split_policy for model in self.model.transformers])
        self.planner = Planner(
            self.batch,
            SharedPrefixFinder(self.cache_layout.full_group, *split.sharing),
            groups=len(self.cache_layout.groups),
            recurrent=self.cache_layout.recurrent,
            window=self.cache_layout.window,
            max_tokens=limits.max_tokens,
            max_samples=limits.max_samples,
            max_length=limits.session_len,
            split_items=split.items,
            split_min_blocks=split.min_blocks,
            max_graph_tokens=transformer.max_graph_tokens,
        )
        self.planner.bind(Mirror(device, arena, (self.planner.nbytes // 4,)) for _ in self.batch.phases)
        self._streams = _, self.compute_stream, _ = [device.stream() for _ in range(3)]
        for phase in self.batch.phases:
            staging = 4 * limits.session_len + MAX_PACKED_BYTES + _SPARE_STAGING
            phase.uploads = BatchCopy(device.driver, device.pinned((staging,), np.uint8))
            phase.use_streams(*(stream.ptr for stream in self._streams))
        self._graphs: dict[int, Handle] = {}

    def admit(self, phase: int) -> None:
        """ADD as many waiting requests as there is room for. This never gives up the GIL."""
        copy, new = self.batch.phases[phase].uploads, []
        for state in self._source.take(self.batch.vacancies, copy.room):
            assert state.spec is not None
            new.append(NewRequest(self.batch.add(state.spec, state.progress), state.spec, state))
        self.model.run(BatchOp.ADD, phase, TensorMap({COPY: copy, NEW_REQUESTS: new}))

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return self._source.agree(endings)

    def allocate_cache(self, arena: Arena, blocks: int) -> None:
        pool, caches = self.cache_layout.allocate(arena, blocks)
        self.model.bind_caches(caches)
        self._pool = pool.view(np.int64)

    def copy_blocks(self, copies: Sequence[Record]) -> None:
        for copy in copies:
            self._device.copy(self._pool[:, copy["source"]], out=self._pool[:, copy["target"]])

    def capture(self, descriptor: Record) -> int:
        graph = self._device.capture(partial(self.launch, descriptor, ()))
        self._graphs[graph.ptr] = graph
        return graph.ptr

    def destroy(self, address: int) -> None:
        del self._graphs[address]

    def launch(self, descriptor: Record, rows: Sequence[Record]) -> None:
        phase, shape = descriptor["phase"], descriptor["shape"]
        arrays = self.planner.arrays(phase, shape)
        env = TensorMap({ROWS: arrays.pop("rows"), SAMPLES: arrays["samples"], HOST_ROWS: _as_rows(rows)})
        tables = arrays.pop("block_tables")
        arrays["shared"] = SharedPrefixes(*arrays["shared"]) if arrays["shared"] else None
        env[PLANS] = [StepPlan(**arrays, blocks=table, max_query_tokens=shape["query_tokens"]) for table in tables]
        env[FEATURES] = Features(descriptor["processed"], descriptor["logprobs"], descriptor["guided"])
        env[DRAFTS] = descriptor["drafts"]
        env[HAS_ADAPTERS], env[HAS_OUTPUTS] = descriptor["adapters"], descriptor["outputs"]
        self.model.run_stages(descriptor["stages"], phase, env)

    def constrain(self, phase: int, rows: Sequence[Record], step_rows: int) -> tuple[list[int], list[int]]:
        env = TensorMap({COPY: self.batch.phases[phase].uploads, HOST_ROWS: _as_rows(rows)})
        env[HAS_OTHER_ROWS] = step_rows > len(rows)
        self.model.run(BatchOp.SETUP, phase, env)
        return env[FAILED_SLOTS], env[LATE_SLOTS]

    def write_outputs(self, phase: int, rows: Sequence[Record]) -> None:
        self.model.run(BatchOp.UNPREP, phase, TensorMap({HOST_ROWS: _as_rows(rows)}))

    def release(self, slots: list[int]) -> list[int]:
        env = TensorMap({SLOTS: slots})
        self.model.run(BatchOp.DEL, -1, env)
        return env[OVERFLOWED_SLOTS]

    def abort(self) -> None:
        """From any thread: stop the device waiting for other ranks."""
        if self._collectives:
            self._collectives.abort()

    def close(self) -> None:
        """Wait for the streams, on which only a loop that has failed leaves work, and drop the graphs."""
        try:
            event = self._device.event()
            for stream in self._streams:
                self._device.driver.record(event.ptr, stream.ptr)
                self._device.driver.synchronize(event.ptr)
        finally:
            self._graphs.clear()
        if self._collectives:
            self._collectives.close()


def _as_rows(records: Sequence[Record]) -> list[Row]:
    return [Row(**record) for record in records]
