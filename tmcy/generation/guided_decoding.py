"""Grammar masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.backend.layouts import Array, Row
from tmcy.backend.rounding import ceil_div
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, HOST_ROWS, NEW_REQUESTS, SAMPLES, SLOTS
from tmcy.core.matcher_input import MatcherInput
from tmcy.core.mirror import Mirror
from tmcy.core.request import RequestState
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FAILED_SLOTS, FEATURES, HAS_OTHER_ROWS, LATE_SLOTS, MASKS


class Grammars(Protocol):
    """A grammar engine: `tmcy.text.grammar.GrammarCompiler` is one, and describes the methods.

    A Generation that runs alone calls the first two, which wait. An engine calls the others.
    """

    def matcher(self, response_format: Mapping[str, Any]) -> Any: ...

    def advance_and_fill(
        self, matchers: Sequence[Any], tokens: Sequence[MatcherInput], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]: ...

    def submit(self, response_format: Mapping[str, Any]) -> Future[Any]: ...

    def fill_masks(
        self,
        matchers: Sequence[Any],
        tokens: Sequence[MatcherInput],
        rows: Sequence[int],
        masks: np.ndarray,
        timeout: float,
        has_other_rows: bool,
    ) -> tuple[dict[int, str], set[int]]: ...


@dataclass
class _GuidedRequest:
    state: RequestState
    prompt_length: int
    consumed: int = 0  # how many generated ids its matcher has seen

    def unseen_tokens(self) -> list[int]:
        unseen = self.state.progress.tokens(self.consumed)
        self.consumed += len(unseen)
        return unseen


class _DraftReader:
    """Downloads drafts from the history, beside the step that computes them. The step before it has been read."""

    def __init__(self, device: Device, history: Array, rows: int) -> None:
        self._device, self._history = device, history
        self._ids, self._stream, self._event = device.pinned((rows,), np.int32), device.stream(), device.event()

    def read(self, rows: Sequence[Row], requests: Sequence[_GuidedRequest]) -> list[list[int]]:
        driver, address, stream = self._device.driver, self._device.address, self._stream.ptr
        if all(row.samples == 1 for row in rows):
            return [[] for _ in rows]
        ids, history, stride = address(self._ids), address(self._history), self._history.shape[1]
        for row, request in zip(rows, requests, strict=True):
            first = row.slot * stride + request.prompt_length + request.state.progress.generated
            if row.samples > 1:
                driver.copy(ids + 4 * row.sample, history + 4 * first, 4 * (row.samples - 1), stream)
        driver.record(self._event.ptr, stream)
        driver.synchronize(self._event.ptr)
        return [self._ids[row.sample :][: row.samples - 1].tolist() for row in rows]


class GuidedDecoding:
    """At SETUP, feeds each guided row's new tokens to its matcher and uploads the tokens that may follow.

    A row with drafts also gets a mask after each. One that its grammar forbids is never sampled, and so never kept.
    Only rows that sample are touched, so a partial prefill or a preemption never advances a grammar.
    Of several ranks, the first makes the masks and sends them to the others.

    Args:
        timeout: the seconds that a step waits for its masks, or None for as long as they take.
    """

    def __init__(
        self,
        device: Device,
        arena: Arena,
        grammars: Grammars | None,
        group: HostComm,
        history: Array,
        *,
        rows: int,
        vocab: int,
        phases: int,
        timeout: float | None,
    ) -> None:
        self._grammars, self._group, self._timeout = grammars, group, timeout
        self._masks = [Mirror(device, arena, (rows, ceil_div(vocab, 32))) for _ in range(phases if grammars else 0)]
        self._drafts = _DraftReader(device, history, rows)
        self._requests: dict[int, _GuidedRequest] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            guided = (new for new in env[NEW_REQUESTS] if new.spec.sampling.guided)
            self._requests.update((new.slot, _GuidedRequest(new.state, len(new.spec.prompt_ids))) for new in guided)
        elif op is BatchOp.SETUP:
            env[FAILED_SLOTS], env[LATE_SLOTS] = [], []
            if env[HOST_ROWS]:
                self._set_up(self._masks[phase], env)
        elif op is BatchOp.FORWARD:
            env[MASKS] = self._masks[phase].device[: len(env[SAMPLES])] if env[FEATURES].guided else None
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._requests.pop(slot, None)

    def _set_up(self, masks: Mirror, env: TensorMap) -> None:
        rows, slots = env[HOST_ROWS], [row.slot for row in env[HOST_ROWS]]
        requests = [self._requests[slot] for slot in slots]
        failures, late = self._fill(requests, rows, masks.host, env) if self._group.rank == 0 else ({}, [])
        if self._group.n_ranks > 1:
            used = [row.sample + index for row in rows for index in range(row.samples)]
            masks.host[used], failures, late = self._group.broadcast((masks.host[used], failures, late))
        width = masks.host.strides[0]
        for row in rows:
            start = row.sample * width
            env[COPY].add(masks.device_address + start, masks.host_address + start, row.samples * width)
        for index, reason in failures.items():
            requests[index].state.fail(f"the grammar of response_format failed: {reason}")
        env[FAILED_SLOTS], env[LATE_SLOTS] = [slots[index] for index in failures], [slots[index] for index in late]

    def _fill(
        self, requests: Sequence[_GuidedRequest], rows: Sequence[Row], masks: np.ndarray, env: TensorMap
    ) -> tuple[dict[int, str], list[int]]:
        """Write the masks, and return the failures and the late ones, by index. A late mask allows nothing."""
        assert self._grammars is not None
        matchers, firsts = [each.state.matcher for each in requests], [row.sample for row in rows]
        tokens = [each.unseen_tokens() for each in requests]
        inputs = list(map(MatcherInput, tokens, self._drafts.read(rows, requests)))
        if self._timeout is None:
            return self._grammars.advance_and_fill(matchers, inputs, firsts, masks), []
        failures, late = self._grammars.fill_masks(matchers, inputs, firsts, masks, self._timeout, env[HAS_OTHER_ROWS])
        for index in late:
            masks[firsts[index]] = 0
        return failures, sorted(late)
