from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from tmcy.runtime.planner import Planner
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.scheduler import Scheduler
from tmcy.runtime.signal_queue import SignalQueue

_Record: TypeAlias = dict[str, Any]

class Stage(IntEnum):
    TARGET = 1
    HEAD = 2
    VERIFY = 4
    DRAFT = 8

class _Host(Protocol):
    def admit(self, phase: int, /) -> None: ...
    def capture(self, descriptor: _Record, /) -> int: ...
    def launch(self, descriptor: _Record, rows: list[_Record], /) -> None: ...
    def constrain(self, phase: int, rows: list[_Record], step_rows: int, /) -> tuple[Sequence[int], Sequence[int]]: ...
    def write_outputs(self, phase: int, rows: list[_Record], /) -> None: ...
    def release(self, slots: list[int], /) -> Sequence[int]: ...
    def agree(self, endings: list[tuple[int, int]], /) -> list[tuple[int, int]]: ...

class StepLoop:
    def __init__(
        self,
        queue: RequestQueue,
        signals: SignalQueue,
        scheduler: Scheduler,
        planner: Planner,
        *,
        lockstep: bool = False,
    ) -> None: ...
    def run(self, host: _Host, *, until_idle: bool = False) -> bool: ...
    def follow(self, host: _Host) -> None: ...
    def halt(self) -> None: ...
    def report(self) -> None: ...
