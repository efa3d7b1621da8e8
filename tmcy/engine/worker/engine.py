"""One rank's engine: its thread, its scheduler and its working memory."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from tmcy.backend.interface import Device
from tmcy.comm.host_comm import CommError
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.request import RequestState
from tmcy.engine.worker.executor import ModelExecutor, RankGroups
from tmcy.engine.worker.limits import SLOW, Limits, cache_entries, short_step_tokens, size_text
from tmcy.engine.worker.weight_store import WeightStore
from tmcy.generation.guided_decoding import Grammars
from tmcy.runtime.cache.manager import CacheManager
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.scheduler import Scheduler
from tmcy.runtime.signal_queue import SignalQueue
from tmcy.runtime.step_loop import StepLoop

logger = logging.getLogger(__name__)


class Engine(ABC):
    """Runs a step loop on a thread of its own, from `start` on. A subclass says where its requests come from.

    The ranks of a model make their engines at the same time. Call the methods with the device active.

    Attributes:
        session_len: the longest sequence: the configured one, or what the KV cache holds if that is less.
        failure: the exception that stopped the loop for good, or None.
    """

    def __init__(
        self,
        store: WeightStore,
        device: Device,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        groups: RankGroups,
        queues: tuple[RequestQueue, SignalQueue],
    ) -> None:
        self.limits = Limits.of(config)
        self.failure: BaseException | None = None
        self.device = device
        self.workspace, self.cache = device.arena(), device.arena()
        group = groups.control
        try:
            self._executor = self._make_executor(store, grammars, groups)
            layout, patience = self._executor.cache_layout, SLOW * config.rank_timeout
            group.barrier(patience)  # ranks that share a device must all have their workspaces by now
            entries = cache_entries(config, device, layout.block_bytes * len(layout.groups))
            blocks = group.all_reduce(entries, "min") * len(layout.groups)
            self._executor.allocate_cache(self.cache, blocks)
            short_step = group.all_reduce(short_step_tokens(store.weights), "min")
            group.barrier(patience)
        except BaseException:
            if hasattr(self, "_executor"):
                self._executor.abort()
                del self._executor
            self._close_arenas()
            raise
        self.session_len = layout.longest_sequence(blocks, self.limits.session_len)
        self._cache_manager = CacheManager(layout.groups, blocks)
        batch, policy = self._executor.batch, self._executor.model.draft_policy
        scheduler = Scheduler(
            batch, self._cache_manager, policy, prefill_budget=self.limits.prefill_tokens, short_step=short_step
        )
        self.board = scheduler.board
        self._loop = StepLoop(*queues, scheduler, self._executor.planner, lockstep=group.n_ranks > 1)
        self._thread = threading.Thread(target=self._serve, name="tmcy-engine", daemon=True)

    @abstractmethod
    def take(self, count: int, nbytes: int) -> list[RequestState]:
        """This turn's new requests: see `RequestQueue.take`."""

    @abstractmethod
    def agree(self, endings: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """In lockstep, after `take`: the leader's interruptions."""

    def start(self) -> None:
        self._thread.start()

    def release_memory(self) -> None:
        """While idle, give back the workspace and the KV cache. Graphs keep their addresses."""
        self.cache.release(keep=False)
        self.workspace.release(keep=False)

    def restore_memory(self) -> None:
        try:
            self.workspace.restore()
            self.cache.restore()
        except MemoryError as error:
            self.release_memory()
            needed, free = size_text(self.workspace.nbytes + self.cache.nbytes), size_text(self.device.free_bytes())
            raise MemoryError(
                f"the KV cache and workspace need {needed} to wake, and {self.device.name} has {free} free; "
                "free some memory and call wake_up again"
            ) from error

    def join(self) -> None:
        """Wait until the leader has stopped, or a rank has failed."""
        self._thread.join()

    def close(self) -> None:
        """Give everything back, once the loop has stopped."""
        self.join()
        del self._loop, self._executor
        self._close_arenas()

    @abstractmethod
    def _run(self) -> None:
        """The thread's work, until the leader stops."""

    @abstractmethod
    def _on_failure(self, error: BaseException) -> BaseException:
        """The loop has raised `error`. Returns the error that started the failure, which may be another rank's."""

    @abstractmethod
    def _on_stop(self) -> object:
        """The loop will not run again. The result is kept until the device has stopped too."""

    def _forget(self, salt: int | None) -> None:
        """On the engine's thread: free the cached blocks of one salt, or of all."""
        if salt is None:
            self._cache_manager.reset()
        else:
            self._cache_manager.forget(salt)
        self._loop.report()

    def _make_executor(self, store: WeightStore, grammars: Grammars, groups: RankGroups) -> ModelExecutor:
        free, limits = self.device.free_bytes(), self.limits
        try:
            return ModelExecutor(self, store, self.device, self.workspace, grammars, limits, groups)
        except MemoryError as error:
            raise MemoryError(
                f"the workspace needs more than the {size_text(free)} that the weights leave on {self.device.name} "
                f"({error}); lower max_batch_size ({limits.max_batch_size}), max_prefill_token_num "
                f"({limits.prefill_tokens}) or session_len ({limits.session_len})"
            ) from error

    def _close_arenas(self) -> None:
        self.cache.close()
        self.workspace.close()

    def _serve(self) -> None:
        try:
            with self.device.activate(self._executor.compute_stream):
                self._run()
        except BaseException as error:
            self.failure = cause = self._on_failure(error)
            logger.error("The engine has stopped: %s", cause, exc_info=None if isinstance(cause, CommError) else cause)
        in_use = self._on_stop()
        with suppress(Exception), self.device.activate():  # a device that has faulted runs nothing more
            self._executor.close()
        del in_use
