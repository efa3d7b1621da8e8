"""The engine of each of a model's ranks after the first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.request import RequestSpec, RequestState
from tmcy.engine.ranks.rank_engine import RankEngine
from tmcy.engine.worker.executor import RankGroups
from tmcy.engine.worker.weight_store import WeightStore
from tmcy.generation.guided_decoding import Grammars
from tmcy.runtime.progress import Progress
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue


class Follower(RankEngine):
    """Does what the leader's messages say. It has no queue and no callers.

    Args:
        call: carries out a lifecycle call on this rank, given its name and arguments, and returns plain data.
    """

    def __init__(
        self,
        store: WeightStore,
        device: Device,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        groups: RankGroups,
        *,
        call: Callable[[str, tuple], Any],
    ) -> None:
        self._call = call
        self._signals = SignalQueue()
        self._requests: dict[int, RequestState] = {}  # by ticket; the loop only borrows them
        self._new_requests: list[RequestState] = []
        self._endings: list[tuple[int, int]] = []
        super().__init__(store, device, grammars, config, groups, (RequestQueue(0), self._signals))

    def take(self, count: int, nbytes: int) -> list[RequestState]:
        return self._new_requests

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return self._endings

    def _run(self) -> None:
        assert self._lockstep is not None
        while True:
            match self._lockstep.receive():
                case "turn", specs, endings:
                    self._turn(specs, endings)
                case "forget", salt:
                    self._forget(salt)
                case "call", name:
                    self._lockstep.call(None, partial(self._call, name))
                case ("stop",):
                    return

    def _turn(self, specs: list[RequestSpec], endings: list[tuple[int, int]]) -> None:
        self._new_requests = [RequestState(Progress(spec.ticket)).set_spec(spec) for spec in specs]
        self._endings = endings
        self._requests.update((request.progress.ticket, request) for request in self._new_requests)
        self._loop.follow(self._executor)
        _, ended = self._signals.take(0) or ([], [])
        for ticket in ended:
            del self._requests[ticket]

    def _on_silence(self) -> None:
        """Only the leader sends messages."""
