"""The engine of a model's first rank, which is its only one without tensor parallelism."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.request import RequestSpec, RequestState
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.ranks.rank_engine import RankEngine
from tmcy.engine.worker.executor import RankGroups
from tmcy.engine.worker.weight_store import WeightStore
from tmcy.generation.guided_decoding import Grammars


@dataclass(eq=False)
class EngineTask:
    """Work for the engine's thread, between two steps. A loop that has stopped skips it."""

    function: Callable[[], Any]
    needs_idle: bool = False
    result: Any = None
    done: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> Any:
        self.done.wait()
        return self.result


class Leader(RankEngine):
    """Takes requests from its queue in the Gateway. Other threads reach the loop's state only through tasks."""

    def __init__(
        self,
        store: WeightStore,
        device: Device,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        groups: RankGroups,
        *,
        gateway: Gateway,
        replica: int,
    ) -> None:
        self._gateway, self._replica, self._queue = gateway, replica, gateway.queues[replica]
        self._weight_version = 0
        self._new_specs: list[RequestSpec | None] = []
        self._lock = threading.RLock()
        self._tasks: list[EngineTask] = []
        self._running = True
        super().__init__(store, device, grammars, config, groups, (self._queue, gateway.signals))

    def take(self, count: int, nbytes: int) -> list[RequestState]:
        requests = self._gateway.take(self._replica, count, nbytes)
        for request in requests:
            request.weight_version = self._weight_version
        if self._lockstep:
            self._new_specs = [request.spec for request in requests]
        return requests

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        self._tell("turn", self._new_specs, endings)
        self._new_specs = []
        return endings

    def pause(self) -> EngineTask:
        """Admit no more requests. The task ends when every rank is idle, with an empty prefix cache."""
        self._queue.hold(True)
        return self._post(partial(self._forget, None), needs_idle=True)

    def resume(self, weight_version: int) -> None:
        self._weight_version = weight_version
        self._queue.hold(False)

    def forget(self, salt: int | None) -> None:
        """Free the cached blocks of one salt, or of all, after the current step."""
        self._post(partial(self._forget, salt))

    def catch_up(self) -> None:
        """Wait until each earlier `forget` has taken effect."""
        with self._lock:
            pending = [task for task in self._tasks if not task.needs_idle]
        for task in pending:
            task.wait()

    def call_followers(self, name: str, arguments: tuple) -> EngineTask | None:
        """Have each follower, if there are any, make a lifecycle call. The task's result is their replies."""
        return self._post(partial(self._call, name, arguments)) if self._lockstep else None

    def stop(self) -> None:
        """Make every rank's loop end, once the requests that have slots have."""
        self._queue.hold(True)
        self._post(self._stop, needs_idle=True)

    def _run(self) -> None:
        while self._running:
            idle = self._loop.run(self._executor, until_idle=bool(self._tasks))
            for task in [task for task in self._tasks.copy() if idle or not task.needs_idle]:
                if self._running:
                    task.result = task.function()
                with self._lock:
                    self._tasks.remove(task)
                task.done.set()

    def _on_silence(self) -> None:
        if not self._tasks:
            self._post(partial(self._tell, "ping"))

    def _break_off(self) -> None:
        super()._break_off()
        self._on_silence()  # an idle loop finds out by sending

    def _on_stop(self) -> object:
        with self._lock:
            self._running = False
        requests: object = None
        if error := self.failure:
            requests = self._gateway.fail_all(self._replica, f"the engine has stopped: {type(error).__name__}: {error}")
        while self._tasks:
            self._tasks.pop().done.set()
        super()._on_stop()
        return requests

    def _post(self, function: Callable[[], Any], *, needs_idle: bool = False) -> EngineTask:
        task = EngineTask(function, needs_idle)
        with self._lock:
            if self._running:
                self._tasks.append(task)
                self._queue.interrupt()
            else:
                task.done.set()
        return task

    def _tell(self, *message: Any) -> None:
        if self._lockstep:
            self._lockstep.send(*message)

    def _forget(self, salt: int | None) -> None:
        self._tell("forget", salt)
        super()._forget(salt)

    def _call(self, name: str, arguments: tuple) -> list[Any]:
        assert self._lockstep is not None
        self._tell("call", name)
        return self._lockstep.call(arguments, lambda _: None)[1:]

    def _stop(self) -> None:
        self._tell("stop")
        self._running = False
