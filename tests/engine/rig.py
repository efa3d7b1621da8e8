"""Ways to watch an engine and to hold it still, so that no test depends on how fast it is."""

from __future__ import annotations

import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tests.support.oracle import Checkpoint
from tests.support.serving import open_engine
from tmcy import ScheduleMetrics, TurboMind
from tmcy.backend.select import open_device
from tmcy.engine.worker.executor import ModelExecutor
from tmcy.runtime.driver import Driver

DEADLINE = 60.0
"""Only a test that has failed waits this long."""

ROOT = Path(__file__).parents[2]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def metrics(engine: TurboMind) -> ScheduleMetrics:
    """A snapshot, checked to agree with itself."""
    snapshot = engine.get_schedule_metrics(0)
    assert snapshot.active_blocks + snapshot.cached_blocks + snapshot.free_blocks == snapshot.total_blocks
    assert 0 <= snapshot.active_seqs <= engine.config.max_batch_size - snapshot.free_slots <= snapshot.total_seqs
    assert snapshot.active_seqs + snapshot.waiting_seqs == snapshot.total_seqs
    return snapshot


def assert_idle(engine: TurboMind) -> None:
    snapshot = metrics(engine)
    assert (snapshot.active_blocks, snapshot.free_slots) == (0, engine.config.max_batch_size)
    assert snapshot.total_seqs == snapshot.idle_sessions


def executor(engine: TurboMind, index: int = 0) -> ModelExecutor:
    return engine._node.engines[index]._executor


def has_task(engine: TurboMind) -> bool:
    """Whether a call on another thread waits for the step loop."""
    return bool(engine._node.leaders[0]._tasks)


@contextmanager
def together(engine: TurboMind) -> Iterator[None]:
    """What is submitted inside reaches the scheduler at once, on leaving."""
    for queue in engine._node.gateway.queues:
        queue.hold(True)
    try:
        yield
        until(lambda: not any(queue.preparing for queue in engine._node.gateway.queues))
    finally:
        for queue in engine._node.gateway.queues:
            queue.hold(False)


class Spy(Driver):
    """Passes calls on, notes those of the engine's thread, and can stop that thread where it waits for a step.

    Attributes:
        calls: (method, stream). For "synchronize", the stream on which the event was last recorded.
        on_wait: called on the engine's thread before each wait.
    """

    def __init__(self, inner: Driver) -> None:
        self.inner = inner
        self.calls: list[tuple[str, int]] = []
        self.on_wait: Callable[[], object] = lambda: None
        self._recorded: dict[int, int] = {}
        self._changed = threading.Condition()
        self._passes: int | None = None
        self._blocked = False

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Inside, the engine reads only the steps that `step` allows."""
        self._passes = 0
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._changed:
            self._passes = None
            self._changed.notify_all()

    @property
    def is_waiting(self) -> bool:
        with self._changed:
            return self._blocked and self._passes == 0

    def allow(self, count: int = 1) -> None:
        with self._changed:
            self._passes += count
            self._changed.notify_all()

    def step(self, count: int = 1) -> None:
        """Let the engine read that many steps, and return when it waits for the next."""
        self.allow(count)
        until(lambda: self.is_waiting)

    def note(self, method: str, stream: int) -> bool:
        on_engine = threading.current_thread().name == "tmcy-engine"
        if on_engine:
            self.calls.append((method, stream))
        return on_engine

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.note("copy", stream)
        self.inner.copy(target, source, nbytes, stream)

    def record(self, event: int, stream: int) -> None:
        self.note("record", stream)
        self._recorded[event] = stream
        self.inner.record(event, stream)

    def wait(self, stream: int, event: int) -> None:
        self.note("wait", stream)
        self.inner.wait(stream, event)

    def replay(self, graph: int, stream: int) -> None:
        self.note("replay", stream)
        self.inner.replay(graph, stream)

    def synchronize(self, event: int) -> None:
        if self.note("synchronize", self._recorded[event]):
            self.on_wait()
            with self._changed:
                self._blocked = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._passes != 0, DEADLINE)
                self._blocked = False
                self._passes = self._passes and self._passes - 1
        self.inner.synchronize(event)


class Redirected:
    """A device whose engine goes through another driver."""

    def __init__(self, inner: Any, driver: Driver) -> None:
        self.inner, self.driver = inner, driver

    def __getattr__(self, name: str) -> Any:
        if name in ("to_host", "extremes", "read_files") and isinstance(self.driver, Spy):  # these wait for a stream
            self.driver.note("synchronize", self.inner.current_stream().ptr)
        return getattr(self.inner, name)


def open_on(device: Any, checkpoint: Checkpoint, **settings: Any) -> TurboMind:
    with mock.patch("tmcy.turbomind.open_device", return_value=device):
        return open_engine(checkpoint, device.kind, **settings)


@contextmanager
def spied(checkpoint: Checkpoint, kind: str, **settings: Any) -> Iterator[tuple[TurboMind, Spy]]:
    device = open_device(kind)
    spy = Spy(device.driver)
    with open_on(Redirected(device, spy), checkpoint, **settings) as engine:
        yield engine, spy


def run_script(body: str, checkpoint: Checkpoint, device: str) -> subprocess.CompletedProcess[str]:
    """Run `body` in a new process, where `load()` opens a small engine."""
    head = f"""
        from tmcy import GenerationConfig, Status, TurboMind
        def load():
            settings = dict(device={device!r}, max_batch_size=16, max_prefill_token_num=256, cache_max_entry_count=96)
            return TurboMind.from_pretrained({str(checkpoint.path)!r}, settings)
    """
    command = [sys.executable, "-c", textwrap.dedent(head) + textwrap.dedent(body)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=2 * DEADLINE)
