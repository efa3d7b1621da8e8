"""The bookkeeping that Generation needs when it runs alone. Inside an engine, the step loop does this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import PADDING, Outcome
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.keys import COPY, LOGITS, SAMPLES, SLOTS
from tmcy.core.logprobs import as_dicts
from tmcy.core.tensor_map import Key, TensorMap
from tmcy.core.token_ids import host_ids
from tmcy.generation.keys import DRAWS, FEATURES, GUIDED_ROWS, NEWCOMERS, Features, Grammars, Guide, Newcomer
from tmcy.generation.recipe import Recipe, make_recipe
from tmcy.generation.sampling import Sampling
from tmcy.generation.stop_criteria import FAILURES
from tmcy.runtime.batch_copy import BatchCopy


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
class _Seat:
    newcomer: Newcomer
    length: int  # with the draws in flight
    in_flight: int = 0
    uploaded: bool = False


@dataclass
class _Step:
    """A phase's buffers, and the batch that is using them."""

    samples: Any
    done: Any
    copy: BatchCopy
    due: BatchOp = BatchOp.SETUP
    rows: list[tuple[int, GenerationRequest, int]] = field(default_factory=list)  # row, request, logprobs_at
    size: int = 0
    entries: int = 0
    features: Features = Features(False, False, False)


class Roster:
    """Gives requests slots, describes each batch to the modules, and hands the results back.

    All work goes on the caller's current stream, ordered after the previous call's by an event.
    """

    def __init__(
        self,
        modules: Callable[[BatchOp, int, TensorMap], None],
        sampling: Sampling,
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
        self._modules, self._sampling, self._device = modules, sampling, device
        self._session_len, self._vocab, self._eos_ids, self._grammars = session_len, vocab, eos_ids, grammars
        self._padded_vocab, self._group = padded_vocab, group
        self._logits = arena.empty(logits_shape, np.float32)
        self._vacant = list(reversed(range(logits_shape[0])))
        self._seats: dict[GenerationRequest, _Seat] = {}
        self._latest = device.event()
        self._unread: list[_Step] = []
        self._steps = [
            _Step(arena.empty((logits_shape[0], 4), np.int32), device.event(), BatchCopy(device.driver))
            for _ in sampling.draws
        ]

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._seat(env[REQUESTS])
        elif op is BatchOp.DEL:
            self._dismiss(env[REQUESTS])
        elif op in _CYCLE:
            if not 0 <= phase < len(self._steps):
                raise ValueError(f"phase must be from 0 to {len(self._steps) - 1}, not {phase}")
            step = self._steps[phase]
            if op is not step.due:
                raise RuntimeError(f"phase {phase} is due for {step.due.name}, not {op.name}")
            stream = self._device.current_stream().ptr
            self._device.driver.wait(stream, self._latest.ptr)
            (self._setup, self._forward, self._fetch, self._update)[_CYCLE.index(op)](step, phase, env, stream)
            self._device.driver.record(self._latest.ptr, stream)
            step.due = _CYCLE[(_CYCLE.index(op) + 1) % len(_CYCLE)]

    def drain(self) -> None:
        """Wait for the work that has been queued."""
        self._device.driver.synchronize(self._latest.ptr)

    def _seat(self, requests: Sequence[GenerationRequest]) -> None:
        """Give each new request a slot. If one is unfit, none gets one."""
        if not all(isinstance(request, GenerationRequest) for request in requests):
            raise TypeError("env['requests'] must be a list of GenerationRequest")
        if len(set(requests)) < len(requests):
            raise ValueError("env['requests'] holds a request twice")
        new = [request for request in requests if request not in self._seats and not request.finish_reason]
        if len(new) > len(self._vacant) or len(requests) > len(self._logits):
            raise ValueError(
                f"max_batch_size is {len(self._logits)}, but the batch has {len(requests)} rows, and "
                f"{len(self._seats) + len(new)} requests are unfinished; BatchOp.DEL drops those no longer needed"
            )
        for request, newcomer in [(request, self._describe(request)) for request in new]:
            self._seats[request] = _Seat(newcomer._replace(slot=self._vacant.pop()), len(newcomer.ids))

    def _describe(self, request: GenerationRequest) -> Newcomer:
        config = request.config.snapshot()
        for name in ("prompt_logprobs", "output_logits", "output_last_hidden_state"):
            if getattr(config, name) is not None:
                raise ValueError(f"{name} needs a model, and Generation alone has none")
        if request.token_ids:
            raise ValueError("a request that has been dropped cannot come back; make a new one from its tokens")
        ids = host_ids(request.input_ids, self._vocab)
        if len(ids) >= self._session_len:
            raise ValueError(f"a prompt of {len(ids)} tokens leaves no room in a session_len of {self._session_len}")
        if config.max_new_tokens == 0:
            raise ValueError("max_new_tokens=0 leaves Generation nothing to do")
        recipe = make_recipe(
            config, prompt_length=len(ids), session_len=self._session_len, vocab=self._vocab, eos_ids=self._eos_ids
        )
        recipe = Recipe(*self._group.broadcast((*recipe,)))  # it may hold a fresh seed
        guide = None
        if recipe.guided and config.response_format is not None:
            if self._grammars is None:
                raise ValueError("response_format needs Generation(..., grammars=GrammarCompiler(...))")
            matcher = self._grammars.matcher(config.response_format)
            guide = Guide(matcher, lambda start: request.token_ids[start:], request.fail)
        return Newcomer(PADDING, ids, (), recipe, guide)

    def _dismiss(self, requests: Sequence[GenerationRequest]) -> None:
        seated = [request for request in dict.fromkeys(requests) if request in self._seats]
        if any(self._seats[request].in_flight for request in seated):
            raise RuntimeError("a request cannot be dropped before the UPDATE of its last step")
        slots = [self._seats.pop(request).newcomer.slot for request in seated]
        self._vacant += slots
        self._modules(BatchOp.DEL, -1, TensorMap({SLOTS: slots}))

    def _setup(self, step: _Step, phase: int, env: TensorMap, stream: int) -> None:
        requests = env[REQUESTS]
        if not requests:
            raise ValueError("env['requests'] is empty")
        if any(other.due is BatchOp.FORWARD for other in self._steps):
            raise RuntimeError("the previous SETUP has not had its FORWARD")
        self._seat(requests)
        live = [
            (row, request, seat)
            for row, request in enumerate(requests)
            if not request.finish_reason and (seat := self._seats[request]).length < seat.newcomer.recipe.max_length
        ]
        if any(seat.newcomer.guide and seat.in_flight for _, _, seat in live):
            raise RuntimeError("a guided request needs the UPDATE of its last step before the next SETUP")

        newcomers = [seat.newcomer for _, _, seat in live if not seat.uploaded]
        samples = np.tile(np.array([0, PADDING, 0, 0], np.int32), (len(requests), 1))
        step.rows, step.size, step.entries = [], len(requests), 0
        for row, request, seat in live:
            samples[row] = row, seat.newcomer.slot, seat.length, step.entries
            step.rows.append((row, request, step.entries))
            step.entries += seat.newcomer.recipe.logprob_entries
            seat.length, seat.in_flight, seat.uploaded = seat.length + 1, seat.in_flight + 1, True
        guided = [(row, seat.newcomer.slot) for row, _, seat in live if seat.newcomer.guide]
        processed = any(seat.newcomer.recipe.processed for _, _, seat in live)
        step.features = Features(processed, step.entries > 0, bool(guided))

        needed = samples.nbytes + sum(new.ids.nbytes + new.recipe.nbytes for new in newcomers)
        step.copy.recycle()
        if step.copy.room < needed:
            step.copy = BatchCopy(self._device.driver, self._device.pinned((2 * needed,), np.uint8))
        step.copy.stage(self._device.address(step.samples), samples)
        self._modules(BatchOp.ADD, phase, TensorMap({NEWCOMERS: newcomers, COPY: step.copy}))
        self._modules(BatchOp.SETUP, phase, TensorMap({GUIDED_ROWS: guided, COPY: step.copy}))
        step.copy.run(stream)
        self._unread.append(step)

    def _forward(self, step: _Step, phase: int, env: TensorMap, stream: int) -> None:
        source, logits = self._device.adopt(env[LOGITS]), self._logits[: step.size]
        shapes = (step.size, self._vocab), (step.size, self._padded_vocab)
        if source.shape not in shapes:
            raise ValueError(f"env['logits'] must have shape {shapes[0]} or {shapes[1]}, not {source.shape}")
        if "float" not in source.dtype.name:
            raise ValueError(f"env['logits'] must be floating point, not {source.dtype}")
        self._device.copy(source, out=logits[:, : source.shape[1]])
        inner = TensorMap({LOGITS: logits, SAMPLES: step.samples[: step.size], FEATURES: step.features})
        self._modules(BatchOp.FORWARD, phase, inner)
        env[OUTPUT_IDS], env[OUTCOMES] = results = self._device.empty((2, step.size), np.int32)
        self._device.copy(inner[DRAWS].T, out=results)

    def _fetch(self, step: _Step, phase: int, env: TensorMap, stream: int) -> None:
        for mirror, pairs in (self._sampling.draws[phase], step.size), (self._sampling.logprobs[phase], step.entries):
            step.copy.add(mirror.host_address, mirror.device_address, 8 * pairs)
        step.copy.run(stream)
        self._device.driver.record(step.done.ptr, stream)

    def _update(self, step: _Step, phase: int, env: TensorMap, stream: int) -> None:
        if step is not self._unread[0]:
            raise RuntimeError("phases must get their UPDATE in the order of their SETUP")
        self._device.driver.synchronize(step.done.ptr)
        del self._unread[0]
        draws, logprobs = self._sampling.draws[phase].host, self._sampling.logprobs[phase].host
        for row, request, at in step.rows:
            seat = self._seats[request]
            seat.in_flight -= 1
            token, outcome = draws[row].tolist()
            if request.finish_reason:
                continue
            if outcome in FAILURES:
                request.fail(FAILURES[outcome])
                continue
            request.token_ids.append(token)
            if entries := seat.newcomer.recipe.logprob_entries:
                request.logprobs += as_dicts(logprobs[None, at : at + entries])
            if outcome != Outcome.CONTINUE:
                request.finish_reason = Outcome(outcome).name.lower()
        self._dismiss([r for _, r, _ in step.rows if r.finish_reason and not self._seats[r].in_flight])
