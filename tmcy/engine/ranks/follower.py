"""The engine of each of a model's ranks after the first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.engine.frontend.request import Request
from tmcy.engine.ranks.lockstep import Groups, stand_in
from tmcy.engine.worker.engine import Engine
from tmcy.generation.keys import Grammars
from tmcy.models.weights.model_weights import ModelWeights
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue


class Follower(Engine):
    """Does what the leader's messages say. It has no queue and no callers.

    Args:
        obey: carries out a lifecycle call on this rank, given its name and arguments, and returns plain data.
    """

    def __init__(
        self,
        weights: ModelWeights,
        device: Device,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        groups: Groups,
        *,
        obey: Callable[[str, tuple], Any],
    ) -> None:
        self._obey = obey
        self._signals = SignalQueue()
        self._twins: dict[int, Request] = {}  # the loop only borrows them
        self._newcomers: list[Request] = []
        self._endings: list[tuple[int, int]] = []
        super().__init__(weights, device, grammars, config, groups, (RequestQueue(0), self._signals))

    def take(self, count: int, nbytes: int) -> list[Request]:
        return self._newcomers

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return self._endings

    def _run(self) -> None:
        assert self._lockstep is not None
        while True:
            match self._lockstep.receive():
                case "turn", newcomers, endings:
                    self._turn(newcomers, endings)
                case "forget", *space:
                    self._pool.forget(*space)
                    self._loop.report()
                case "obey", name:
                    self._lockstep.call(None, partial(self._obey, name))
                case ("stop",):
                    return

    def _turn(self, newcomers: list[tuple], endings: list[tuple[int, int]]) -> None:
        self._newcomers, self._endings = [stand_in(newcomer) for newcomer in newcomers], endings
        self._twins.update((request.ticket, request) for request in self._newcomers)
        self._loop.follow(self._executor)
        _, ended = self._signals.take(0) or ([], [])
        for ticket in ended:
            del self._twins[ticket]

    def _on_lull(self) -> None:
        """It is the leader's to speak."""

    def _on_stop(self) -> None:
        """Nobody waits on this rank's requests."""
