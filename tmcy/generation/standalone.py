"""Generation on a caller's own logits: the checks and conversions between the caller's objects and a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import PADDING, ROW, SAMPLE, Row
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.keys import COPY, HOST_ROWS, LOGITS, NEW_REQUESTS, PLANS, ROWS, SAMPLES, SLOTS, NewRequest
from tmcy.core.request import RequestSpec, RequestState
from tmcy.core.sampling_params import pack_sampling_params
from tmcy.core.tensor_map import Key, TensorMap
from tmcy.core.token_ids import host_ids
from tmcy.generation.guided_decoding import Grammars
from tmcy.generation.keys import FAILED_SLOTS, FEATURES, SAMPLED, Features
from tmcy.runtime.batch import PersistentBatch
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.phase import Phase
from tmcy.runtime.progress import Ending, Progress


@dataclass(eq=False)
class GenerationRequest:
    """One sequence for a Generation that runs alone. UPDATE fills in the results.

    Attributes:
        input_ids: the prompt, in host memory. Penalties and phrases look at it.
        token_ids, logprobs: the generated ids, and if the config asks, a dict for each.
        finish_reason: None, then "stop", "length" or "error".
    """

    input_ids: Any
    config: GenerationConfig = field(default_factory=GenerationConfig)
    token_ids: list[int] = field(default_factory=list, init=False)
    logprobs: list[dict[int, float]] = field(default_factory=list, init=False)
    finish_reason: str | None = field(default=None, init=False)
    error: str | None = field(default=None, init=False)

    def fail(self, message: str) -> None:
        self.finish_reason, self.error = "error", message


REQUESTS = Key[Sequence[GenerationRequest]]("requests")
OUTPUT_IDS = Key[Any]("output_ids")
OUTCOMES = Key[Any]("outcomes")

_CYCLE = (BatchOp.SETUP, BatchOp.FORWARD, BatchOp.FETCH, BatchOp.UPDATE)


@dataclass
class _Step:
    """The batch that is using a phase. `requests` has one for each row of logits."""

    rows: Any
    due: BatchOp = BatchOp.SETUP
    requests: Sequence[GenerationRequest] = ()
    features: Features = Features(False, False, False)


class Standalone:
    """Stands where an engine would: it turns a caller's `env` into that of Generation's modules.

    All work goes on the caller's current stream, ordered after the previous call's by an event.
    """

    def __init__(
        self,
        run_modules: Callable[[BatchOp, int, TensorMap], None],
        batch: PersistentBatch,
        device: Device,
        arena: Arena,
        *,
        logits_shape: tuple[int, int],
        session_len: int,
        vocab: int,
        padded_vocab: int,
        eos_ids: Sequence[int],
        grammars: Grammars | None,
        group: HostComm,
    ) -> None:
        self._run_modules, self._batch, self._device = run_modules, batch, device
        self._session_len, self._vocab, self._eos_ids, self._grammars = session_len, vocab, eos_ids, grammars
        self._padded_vocab, self._group = padded_vocab, group
        self._logits = arena.empty(logits_shape, np.float32)
        self._samples = arena.empty((logits_shape[0], SAMPLE.itemsize // 4), np.int32)
        self._steps = [_Step(arena.empty((logits_shape[0], ROW.itemsize // 4), np.int32)) for _ in batch.phases]
        self._unread: list[_Step] = []
        self._requests: dict[GenerationRequest, NewRequest] = {}  # the slot is PADDING until the first SETUP
        self._latest = device.event()

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._accept(env[REQUESTS])
        elif op is BatchOp.DEL:
            self._drop(env[REQUESTS])
        elif op in _CYCLE:
            if not 0 <= phase < len(self._steps):
                raise ValueError(f"phase must be from 0 to {len(self._steps) - 1}, not {phase}")
            step, stream = self._steps[phase], self._device.current_stream().ptr
            if op is not step.due:
                raise RuntimeError(f"phase {phase} is due for {step.due.name}, not {op.name}")
            self._batch.phases[phase].use_streams(stream, stream, stream)
            self._device.driver.wait(stream, self._latest.ptr)
            handler = (self._setup, self._forward, self._fetch, self._update)[_CYCLE.index(op)]
            handler(step, self._batch.phases[phase], env)
            self._device.driver.record(self._latest.ptr, stream)
            step.due = _CYCLE[(_CYCLE.index(op) + 1) % len(_CYCLE)]

    def drain(self) -> None:
        """Wait for the work that has been queued."""
        self._device.driver.synchronize(self._latest.ptr)

    def _accept(self, requests: Sequence[GenerationRequest]) -> None:
        """Check the new requests and keep room for them. If one is unfit, none is accepted."""
        if not all(isinstance(request, GenerationRequest) for request in requests):
            raise TypeError("env['requests'] must be a list of GenerationRequest")
        if len(set(requests)) < len(requests):
            raise ValueError("env['requests'] holds a request twice")
        new = [request for request in requests if request not in self._requests and not request.finish_reason]
        if max(len(self._requests) + len(new), len(requests)) > len(self._logits):
            raise ValueError(
                f"max_batch_size is {len(self._logits)}, but the batch has {len(requests)} rows, and "
                f"{len(self._requests) + len(new)} requests are unfinished; BatchOp.DEL drops those no longer needed"
            )
        self._requests |= {request: self._check(request) for request in new}

    def _check(self, request: GenerationRequest) -> NewRequest:
        config = request.config.snapshot()
        for name in ("prompt_logprobs", "output_logits", "output_last_hidden_state", "output_hidden_states"):
            if getattr(config, name) is not None:
                raise ValueError(f"{name} needs a model, and Generation alone has none")
        if request.token_ids:
            raise ValueError("a request that has been dropped cannot come back; make a new one from its tokens")
        ids = host_ids(request.input_ids, self._vocab)
        if len(ids) >= self._session_len:
            raise ValueError(f"a prompt of {len(ids)} tokens leaves no room in a session_len of {self._session_len}")
        if config.max_new_tokens == 0:
            raise ValueError("max_new_tokens=0 leaves Generation nothing to do")
        sampling = pack_sampling_params(
            config, prompt_length=len(ids), session_len=self._session_len, vocab=self._vocab, eos_ids=self._eos_ids
        )
        spec = RequestSpec(0, ids, ids, self._group.broadcast(sampling))  # it may hold a fresh seed
        state = RequestState(Progress(0)).set_spec(spec)
        if sampling.guided and config.response_format is not None:
            if self._grammars is None:
                raise ValueError("response_format needs Generation(..., grammars=GrammarCompiler(...))")
            state.matcher = self._grammars.matcher(config.response_format)
        return NewRequest(PADDING, spec, state)

    def _is_in_flight(self, request: GenerationRequest) -> bool:
        slot = self._requests[request].slot
        return slot != PADDING and self._batch.is_in_flight(slot)

    def _drop(self, requests: Sequence[GenerationRequest]) -> None:
        known = [request for request in dict.fromkeys(requests) if request in self._requests]
        if any(map(self._is_in_flight, known)):
            raise RuntimeError("a request cannot be dropped before the UPDATE of its last step")
        for request in known:
            if (slot := self._requests.pop(request).slot) != PADDING:
                self._batch.end(slot, Ending.CANCELLED)
        self._run_modules(BatchOp.DEL, -1, TensorMap({SLOTS: self._batch.retire()}))

    def _setup(self, step: _Step, phase: Phase, env: TensorMap) -> None:
        requests = list(env[REQUESTS])
        if not requests:
            raise ValueError("env['requests'] is empty")
        if any(other.due is BatchOp.FORWARD for other in self._steps):
            raise RuntimeError("the previous SETUP has not had its FORWARD")
        self._accept(requests)
        live = [request for request in requests if not request.finish_reason]
        if any(self._requests[request].spec.sampling.guided and self._is_in_flight(request) for request in live):
            raise RuntimeError("a guided request needs the UPDATE of its last step before the next SETUP")

        new = []
        for request in live:
            slot, spec, state = self._requests[request]
            if slot == PADDING:
                self._requests[request] = NewRequest(self._batch.add(spec, state.progress), spec, state)
                new.append(self._requests[request])
        records = self._batch.setup(phase, [None if r.finish_reason else self._requests[r].slot for r in requests])
        rows = [Row(*record) for record in np.frombuffer(records, ROW).tolist()]
        sampling = {
            row: self._requests[r].spec.sampling for row, r in zip(rows, requests, strict=True) if row.slot != PADDING
        }
        guided = [row for row, params in sampling.items() if params.guided]
        step.requests = requests
        step.features = Features(
            processed=any(params.processed for params in sampling.values()),
            logprobs=any(params.logprob_entries for params in sampling.values()),
            guided=bool(guided),
        )

        needed = len(records) + sum(each.spec.upload_bytes for each in new)
        if phase.uploads.room < needed:
            phase.uploads = BatchCopy(self._device.driver, self._device.pinned((2 * needed,), np.uint8))
        phase.uploads.stage(self._device.address(step.rows), records)
        inner = TensorMap({NEW_REQUESTS: new, HOST_ROWS: guided, COPY: phase.uploads})
        self._run_modules(BatchOp.ADD, phase.index, inner)
        self._run_modules(BatchOp.SETUP, phase.index, inner)
        for slot in inner[FAILED_SLOTS]:
            self._batch.end(slot, Ending.FAILED)
        phase.upload()
        self._unread.append(step)

    def _forward(self, step: _Step, phase: Phase, env: TensorMap) -> None:
        size = len(step.requests)
        source, logits = self._device.adopt(env[LOGITS]), self._logits[:size]
        shapes = (size, self._vocab), (size, self._padded_vocab)
        if source.shape not in shapes:
            raise ValueError(f"env['logits'] must have shape {shapes[0]} or {shapes[1]}, not {source.shape}")
        if "float" not in source.dtype.name:
            raise ValueError(f"env['logits'] must be floating point, not {source.dtype}")
        self._device.copy(source, out=logits[:, : source.shape[1]])
        inner = TensorMap({ROWS: step.rows[:size], PLANS: (), SAMPLES: self._samples[:size]})
        inner.update({LOGITS: logits, FEATURES: step.features})
        self._run_modules(BatchOp.PREPARE, phase.index, inner)
        self._run_modules(BatchOp.FORWARD, phase.index, inner)
        env[OUTPUT_IDS], env[OUTCOMES] = results = self._device.empty((2, size), np.int32)
        self._device.copy(inner[SAMPLED].T, out=results)

    def _fetch(self, step: _Step, phase: Phase, env: TensorMap) -> None:
        phase.fetch()

    def _update(self, step: _Step, phase: Phase, env: TensorMap) -> None:
        if step is not self._unread[0]:
            raise RuntimeError("phases must get their UPDATE in the order of their SETUP")
        self._batch.update()
        del self._unread[0]
        known = [request for request in step.requests if request in self._requests]
        for request in known:
            slot, _, state = self._requests[request]
            if not request.finish_reason:
                if state.wants_logprobs:
                    request.logprobs += state.progress.logprobs(len(request.logprobs))
                request.token_ids += state.progress.tokens(len(request.token_ids))
                request.finish_reason, request.error = state.explain(self._batch.ending(slot))
        self._drop([request for request in known if request.finish_reason and not self._is_in_flight(request)])
