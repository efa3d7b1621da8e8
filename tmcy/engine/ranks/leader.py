"""The engine of a model's first rank, which is its only one without tensor parallelism."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.frontend.request import Request
from tmcy.engine.ranks.lockstep import Groups, describe
from tmcy.engine.worker.engine import Engine
from tmcy.generation.keys import Grammars
from tmcy.models.weights.model_weights import ModelWeights


@dataclass(eq=False)
class Job:
    """Work for the engine's thread, between two steps. A loop that has stopped skips it."""

    work: Callable[[], Any]
    needs_idle: bool = False
    result: Any = None
    done: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> Any:
        self.done.wait()
        return self.result


class Leader(Engine):
    """Takes requests from its queue in the Gateway. Other threads reach the loop's state only through jobs."""

    def __init__(
        self,
        weights: ModelWeights,
        device: Device,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        groups: Groups,
        *,
        gateway: Gateway,
        replica: int,
    ) -> None:
        self._gateway, self._replica, self._queue = gateway, replica, gateway.queues[replica]
        self._weight_version = 0
        self._newcomers: list[tuple] = []
        self._lock = threading.RLock()
        self._jobs: list[Job] = []
        self._running = True
        super().__init__(weights, device, grammars, config, groups, (self._queue, gateway.signals))

    def take(self, count: int, nbytes: int) -> list[Request]:
        requests = self._gateway.take(self._replica, count, nbytes)
        for request in requests:
            request.ledger.weight_version = self._weight_version
        if self._lockstep:
            self._newcomers = [describe(request) for request in requests]
        return requests

    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        self._tell("turn", self._newcomers, endings)
        self._newcomers = []
        return endings

    def pause(self) -> Job:
        """Admit no more requests. The job ends when every rank is idle, with an empty prefix cache."""
        self._queue.hold(True)
        return self._post(self._forget, needs_idle=True)

    def resume(self, weight_version: int) -> None:
        self._weight_version = weight_version
        self._queue.hold(False)

    def forget(self, space: int) -> None:
        """Free a space's cached blocks, after the current step."""
        self._post(partial(self._forget, space))

    def catch_up(self) -> None:
        """Wait until each earlier `forget` has taken effect."""
        with self._lock:
            pending = [job for job in self._jobs if not job.needs_idle]
        for job in pending:
            job.wait()

    def call_followers(self, name: str, arguments: tuple) -> Job | None:
        """Have each follower, if there are any, `obey`. The job's result is their replies."""
        return self._post(partial(self._call, name, arguments)) if self._lockstep else None

    def stop(self) -> None:
        """Make every rank's loop end, once the requests that have slots have."""
        self._queue.hold(True)
        self._post(self._stop, needs_idle=True)

    def _run(self) -> None:
        while self._running:
            idle = self._loop.run(self._executor, until_idle=bool(self._jobs))
            for job in [job for job in self._jobs.copy() if idle or not job.needs_idle]:
                if self._running:
                    job.result = job.work()
                    self._loop.report()
                with self._lock:
                    self._jobs.remove(job)
                job.done.set()

    def _on_lull(self) -> None:
        if not self._jobs:
            self._post(partial(self._tell, "ping"))

    def _break_off(self) -> None:
        super()._break_off()
        self._on_lull()  # an idle loop finds out by sending

    def _on_stop(self) -> list[Request]:
        with self._lock:
            self._running = False
        requests = []
        if error := self.failure:
            requests = self._gateway.fail_all(self._replica, f"the engine has stopped: {type(error).__name__}: {error}")
        while self._jobs:
            self._jobs.pop().done.set()
        return requests

    def _post(self, work: Callable[[], Any], *, needs_idle: bool = False) -> Job:
        job = Job(work, needs_idle)
        with self._lock:
            if self._running:
                self._jobs.append(job)
                self._queue.interrupt()
            else:
                job.done.set()
        return job

    def _tell(self, *message: Any) -> None:
        if self._lockstep:
            self._lockstep.send(*message)

    def _forget(self, *space: int) -> None:
        self._tell("forget", *space)
        self._pool.forget(*space)

    def _call(self, name: str, arguments: tuple) -> list[Any]:
        assert self._lockstep is not None
        self._tell("obey", name)
        return self._lockstep.call(arguments, lambda _: None)[1:]

    def _stop(self) -> None:
        self._tell("stop")
        self._running = False
