"""What the engines of a model's ranks have in common."""

from __future__ import annotations

from abc import abstractmethod

from tmcy.comm.host_comm import CommError
from tmcy.engine.ranks.lockstep import Lockstep
from tmcy.engine.worker.engine import Engine
from tmcy.engine.worker.executor import RankGroups


class RankEngine(Engine):
    """An engine that may have peers. It keeps in step with them, and fails when one of them does."""

    _lockstep: Lockstep | None = None

    def start_with(self, groups: RankGroups, timeout: float) -> None:
        self._group = groups.control
        if self._group.n_ranks > 1:
            self._lockstep = Lockstep(groups, timeout, on_silence=self._on_silence, on_failure=self._break_off)
        self.start()

    @abstractmethod
    def _on_silence(self) -> None:
        """See `Lockstep`."""

    def _on_failure(self, error: BaseException) -> BaseException:
        if self._lockstep:
            self._group.abort(f"rank {self._group.rank} failed: {type(error).__name__}: {error}")
            self._break_off()
            try:
                self._group.check()
            except CommError as first:  # this rank's own error may be only a consequence
                if not str(first).endswith(str(error)):
                    return first
        return error

    def _on_stop(self) -> object:
        if self._lockstep:
            self._lockstep.close()
        return None

    def _break_off(self) -> None:
        """Free a device that waits for a failed peer. What it then delivers must not be read."""
        self._loop.halt()
        self._executor.abort()
