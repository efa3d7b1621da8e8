"""Grammar masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.backend.rounding import ceil_div
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, HOST_ROWS, NEW_REQUESTS, SAMPLES, SLOTS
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
        self, matchers: Sequence[Any], tokens: Sequence[int], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]: ...

    def submit(self, response_format: Mapping[str, Any]) -> Future[Any]: ...

    def fill_masks(
        self,
        matchers: Sequence[Any],
        tokens: Sequence[int],
        rows: Sequence[int],
        masks: np.ndarray,
        timeout: float,
        has_other_rows: bool,
    ) -> tuple[dict[int, str], set[int]]: ...


@dataclass
class _GuidedRequest:
    state: RequestState
    consumed: int = 0  # how many generated ids its matcher has seen

    def next_token(self) -> int:
        """The id that the matcher has not seen, or -1. Every token has a mask, so there is at most one."""
        unseen = self.state.progress.tokens(self.consumed)
        self.consumed += len(unseen)
        return unseen[0] if unseen else -1


class GuidedDecoding:
    """At SETUP, feeds each guided row's last token to its matcher and uploads the tokens that may follow.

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
        *,
        rows: int,
        vocab: int,
        phases: int,
        timeout: float | None,
    ) -> None:
        self._grammars, self._group, self._timeout = grammars, group, timeout
        self._masks = [Mirror(device, arena, (rows, ceil_div(vocab, 32))) for _ in range(phases if grammars else 0)]
        self._requests: dict[int, _GuidedRequest] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            guided = (new for new in env[NEW_REQUESTS] if new.spec.sampling.guided)
            self._requests.update((new.slot, _GuidedRequest(new.state)) for new in guided)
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
        slots, rows = [row.slot for row in env[HOST_ROWS]], [row.sample for row in env[HOST_ROWS]]
        requests = [self._requests[slot] for slot in slots]
        failures, late = self._fill(requests, rows, masks.host, env) if self._group.rank == 0 else ({}, [])
        if self._group.n_ranks > 1:
            masks.host[rows], failures, late = self._group.broadcast((masks.host[rows], failures, late))
        width = masks.host.strides[0]
        for row in rows:
            env[COPY].add(masks.device_address + row * width, masks.host_address + row * width, width)
        for index, reason in failures.items():
            requests[index].state.fail(f"the grammar of response_format failed: {reason}")
        env[FAILED_SLOTS], env[LATE_SLOTS] = [slots[index] for index in failures], [slots[index] for index in late]

    def _fill(
        self, requests: Sequence[_GuidedRequest], rows: Sequence[int], masks: np.ndarray, env: TensorMap
    ) -> tuple[dict[int, str], list[int]]:
        """Write the masks, and return the failures and the late ones, by index. A late mask allows nothing."""
        assert self._grammars is not None
        matchers, tokens = [each.state.matcher for each in requests], [each.next_token() for each in requests]
        if self._timeout is None:
            return self._grammars.advance_and_fill(matchers, tokens, rows, masks), []
        failures, late = self._grammars.fill_masks(matchers, tokens, rows, masks, self._timeout, env[HAS_OTHER_ROWS])
        for index in late:
            masks[rows[index]] = 0
        return failures, sorted(late)
