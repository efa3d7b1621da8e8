"""Streams, events and graphs on the host.

Ordinarily work runs as it is queued. A strict stream instead runs work as late as CUDA would be
allowed to: only when the host awaits an event that depends on it. A missing event then reads stale
data, and staging memory that is reused too early sends the wrong bytes, every time.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tmcy.backend.interface import Handle
from tmcy.runtime.driver import Driver

Work = Callable[[], object]
P = ParamSpec("P")
Owner = TypeVar("Owner", bound="Queueing")


class _Handle:
    @property
    def ptr(self) -> int:
        return id(self)


H = TypeVar("H", bound=_Handle)


class Stream(_Handle):
    def __init__(self, *, deferred: bool) -> None:
        self._deferred = deferred
        self._backlog: deque[Work] = deque()

    @property
    def done(self) -> bool:
        return not self._backlog

    def submit(self, work: Work) -> None:
        if self._deferred:
            self._backlog.append(work)
        else:
            _run(work)

    def advance(self) -> None:
        _run(self._backlog.popleft())


class Mark:
    """A point in a stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.passed = False
        stream.submit(partial(setattr, self, "passed", True))


class Event(_Handle):
    mark: Mark | None = None


class Graph(_Handle):
    """Ops with the arrays and scalars that they were given at capture."""

    def __init__(self) -> None:
        self.nodes: list[Work] = []


def _run(work: Work) -> None:
    with np.errstate(all="ignore"):  # padding rows may hold anything
        work()


class _ThreadState(threading.local):
    stream: Stream | None = None
    capture: Graph | None = None


class HostDriver(Driver):
    """Owns the order in which one device's work runs."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._handles: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._thread = _ThreadState()
        self._advancing = threading.RLock()
        # The caller reads NumPy arrays without asking, so the caller's own stream never defers.
        self._default_stream = self.register(Stream(deferred=False))

    def register(self, handle: H) -> H:
        self._handles[handle.ptr] = handle
        return handle

    @property
    def current_stream(self) -> Stream:
        return self._thread.stream or self._default_stream

    @contextmanager
    def using(self, stream: Handle) -> Iterator[None]:
        previous, self._thread.stream = self._thread.stream, self._handles[stream.ptr]
        try:
            yield
        finally:
            self._thread.stream = previous

    def launch(self, op: Work) -> None:
        """Queue an op on the current stream, or add it to the graph under capture."""
        if self._thread.capture is None:
            self.current_stream.submit(op)
        else:
            self._thread.capture.nodes.append(op)

    def capture(self, work: Callable[[], None]) -> Graph:
        self.refuse_capture("capture")
        graph = self._thread.capture = self.register(Graph())
        try:
            work()
        finally:
            self._thread.capture = None
        return graph

    def refuse_capture(self, call: str) -> None:
        if self._thread.capture is not None:
            raise RuntimeError(f"{call} cannot be part of a graph")

    def finish_current_stream(self) -> None:
        self.refuse_capture("waiting for a stream")
        self._reach(Mark(self.current_stream))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.refuse_capture("copy")
        self._handles[stream].submit(partial(ctypes.memmove, target, source, nbytes))

    def record(self, event: int, stream: int) -> None:
        self._handles[event].mark = Mark(self._handles[stream])

    def wait(self, stream: int, event: int) -> None:
        self._handles[stream].submit(partial(self._reach, self._handles[event].mark))

    def synchronize(self, event: int) -> None:
        self.refuse_capture("synchronize")
        self._reach(self._handles[event].mark)

    def replay(self, graph: int, stream: int) -> None:
        for node in self._handles[graph].nodes:
            self._handles[stream].submit(node)

    def _reach(self, mark: Mark | None) -> None:
        """Run the work before `mark`, and no more. An event that was never recorded has none."""
        if mark is None or mark.passed:
            return
        with self._advancing:
            while not mark.passed:
                mark.stream.advance()


class Queueing:
    """Base of the classes whose methods are `queued`."""

    def __init__(self, driver: HostDriver) -> None:
        self._driver = driver


def queued(op: Callable[Concatenate[Owner, P], None]) -> Callable[Concatenate[Owner, P], None]:
    """Make a method run in stream order, as a kernel would."""

    @wraps(op)
    def launch(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._driver.launch(partial(op, self, *args, **kwargs))

    return launch
