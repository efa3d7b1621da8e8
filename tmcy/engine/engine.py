"""One rank's engine: its thread, its scheduler and its working memory."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tmcy.backend.interface import Device
from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.checkpoint import ModelWeights
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.engine.executor import ModelExecutor
from tmcy.engine.gateway import Gateway
from tmcy.engine.limits import Limits, cache_blocks, size_text
from tmcy.generation.keys import Grammars
from tmcy.runtime.block_pool import BlockPool
from tmcy.runtime.scheduler import Scheduler
from tmcy.runtime.step_loop import StepLoop

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    work: Callable[[], object]
    needs_idle: bool
    done: threading.Event


class Engine:
    """Runs the step loop on a thread of its own. Other threads reach the loop's state only through jobs.

    Call the methods with the device active, and all but `forget` and `catch_up` from one thread at a time.

    Attributes:
        session_len: the longest sequence: the configured one, or what the KV cache holds if that is less.
        failure: the exception that stopped the loop for good, or None.
    """

    def __init__(
        self, gateway: Gateway, weights: ModelWeights, device: Device, grammars: Grammars, config: TurbomindEngineConfig
    ) -> None:
        self.limits = Limits.of(config)
        self.failure: BaseException | None = None
        self.workspace, self.cache = device.arena(), device.arena()
        self._gateway, self._device = gateway, device
        try:
            self._executor = self._make_executor(weights, grammars)
            decoder = self._executor.model.decoder
            self._pool = BlockPool(cache_blocks(config, device, decoder.block_bytes))
            decoder.allocate_cache(self.cache, self._pool.total)
        except BaseException:
            self._close_arenas()
            raise
        self.session_len = min(self.limits.session_len, self._pool.total * BLOCK_TOKENS)
        scheduler = Scheduler(self._executor.table, self._pool, self.limits.prefill_tokens)
        self.board = scheduler.board
        self._loop = StepLoop(gateway.queue, gateway.signals, scheduler, self._executor.planner, self._executor.phases)
        self._lock = threading.RLock()
        self._jobs: list[_Job] = []
        self._running = True
        self._thread = threading.Thread(target=self._serve, name="tmcy-engine", daemon=True)
        self._thread.start()

    def pause(self) -> None:
        """Admit no more requests, wait for those that have slots to end, and empty the prefix cache.

        On return the device is idle too.
        """
        self._gateway.queue.hold(True)
        self._post(self._pool.forget, needs_idle=True).wait()

    def resume(self, weight_version: int) -> None:
        self._executor.weight_version = weight_version
        self._gateway.queue.hold(False)

    def release_memory(self) -> None:
        """While paused, give back the workspace and the KV cache. Graphs keep their addresses."""
        self.cache.release(keep=False)
        self.workspace.release(keep=False)

    def restore_memory(self) -> None:
        try:
            self.workspace.restore()
            self.cache.restore()
        except MemoryError as error:
            self.release_memory()
            needed, free = size_text(self.workspace.nbytes + self.cache.nbytes), size_text(self._device.free_bytes())
            raise MemoryError(
                f"the KV cache and workspace need {needed} to wake, and {self._device.name} has {free} free; "
                "free some memory and call wake_up again"
            ) from error

    def forget(self, space: int) -> None:
        """Free a space's cached blocks, after the current step."""
        self._post(partial(self._pool.forget, space))

    def catch_up(self) -> None:
        """Wait until each earlier `forget` has taken effect."""
        with self._lock:
            pending = [job.done for job in self._jobs if not job.needs_idle]
        for done in pending:
            done.wait()

    def close(self) -> None:
        """Stop once the requests that have slots have ended, and give everything back."""
        self._gateway.queue.hold(True)
        self._post(self._stop, needs_idle=True)
        self._thread.join()
        del self._loop, self._executor  # graphs first, then the memory that they name
        self._close_arenas()

    def _make_executor(self, weights: ModelWeights, grammars: Grammars) -> ModelExecutor:
        free, limits = self._device.free_bytes(), self.limits
        try:
            return ModelExecutor(self._gateway, weights, self._device, self.workspace, grammars, limits)
        except MemoryError as error:
            raise MemoryError(
                f"the workspace needs more than the {size_text(free)} that the weights leave on {self._device.name} "
                f"({error}); lower max_batch_size ({limits.max_batch_size}), max_prefill_token_num "
                f"({limits.prefill_tokens}) or session_len ({limits.session_len})"
            ) from error

    def _close_arenas(self) -> None:
        self.cache.close()
        self.workspace.close()

    def _post(self, work: Callable[[], object], *, needs_idle: bool = False) -> threading.Event:
        """Have the engine's thread do some work between steps. A loop that has stopped skips it."""
        job = _Job(work, needs_idle, threading.Event())
        with self._lock:
            if self._running:
                self._jobs.append(job)
                self._gateway.queue.interrupt()
            else:
                job.done.set()
        return job.done

    def _stop(self) -> None:
        self._running = False

    def _serve(self) -> None:
        try:
            with self._device.activate(self._executor.compute_stream):
                while self._running:
                    self._do_jobs(idle=self._loop.run(self._executor, until_idle=bool(self._jobs)))
        except BaseException as error:
            self._fail(error)
        finally:
            with self._lock:
                self._running = False
                for job in self._jobs:
                    job.done.set()

    def _do_jobs(self, *, idle: bool) -> None:
        with self._lock:
            due = [job for job in self._jobs if idle or not job.needs_idle]
            for job in due:
                job.work()
            self._loop.report()
            self._jobs = [job for job in self._jobs if job.needs_idle and not idle]
        for job in due:
            job.done.set()

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        logger.error("The engine has stopped", exc_info=error)
        requests = self._gateway.fail_all(f"the engine has stopped: {type(error).__name__}: {error}")
        with suppress(Exception), self._device.activate():  # a device that has faulted runs nothing more
            self._executor.drain()
        del requests  # until now, queued kernels could still use their arrays
