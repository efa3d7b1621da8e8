"""The ranks of one process, serving as one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from tmcy.checkpoint.fields import listing
from tmcy.comm.host_comm import CommError
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.status import Status
from tmcy.engine.frontend.adapters import AdapterRegistry
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.frontend.intake import Intake
from tmcy.engine.frontend.metrics import ScheduleMetrics
from tmcy.engine.frontend.preparer import Preparer
from tmcy.engine.ranks.leader import Leader
from tmcy.engine.ranks.rank import Rank
from tmcy.engine.worker.engine import Engine
from tmcy.generation.guided_decoding import Grammars
from tmcy.models.config import ModelConfig
from tmcy.models.lora.peft import Factors


class Node:
    """Starts the ranks' engines behind one Gateway, and takes them through sleep, wake and updates together.

    A node holds whole replicas, or a part of one. One with no leading rank is a *dummy*: it computes, and
    everything it does is decided by its leader's node. Lifecycle calls come from one thread at a time.

    Args:
        adapters: those to load first, so that the KV cache is sized for what they leave. Each node loads its own.

    Attributes:
        asleep: which of "weights" and "kv_cache" some rank may lack.
    """

    def __init__(
        self,
        ranks: Sequence[Rank],
        model: ModelConfig,
        config: TurbomindEngineConfig,
        grammars: Grammars,
        ffi_ctx_factory: Callable[[], object] | None,
        adapters: Mapping[str, Factors],
    ) -> None:
        self._ranks = ranks
        self._leading = [rank for rank in ranks if rank.position == 0]
        self._updating = False  # between the buckets of one update
        self.asleep: set[str] = set()
        self._spans_nodes = len(ranks) < config.tp
        self.adapters = AdapterRegistry(lambda adapter: self._dropper.submit(partial(self._drop_adapter, adapter)))
        self.gateway = Gateway(len(self._leading), ffi_ctx_factory)
        try:
            for name, factors in adapters.items():
                self._load_here(adapter := self.adapters.new_id(name), factors, factors)
                self.adapters.publish(name, adapter)
            self._start_engines(grammars)
        except BaseException:
            self._close_engines()
            for rank in ranks:
                rank.engine = None
                with rank.device.activate():
                    for adapter in range(1, len(adapters) + 1):
                        rank.drop_adapter(adapter)
            raise
        self._dropper = Preparer("tmcy-adapters")
        self.intake = Intake(self.gateway, self.leaders, ranks[0].device, model, grammars, config, self.adapters)
        if not self._leading:
            reason = "this node has no queue: it computes for the node with its model's first rank"
            self.gateway.set_refusal(Status.NO_QUEUE, reason, final=True)

    @property
    def engines(self) -> list[Engine]:
        return [rank.engine for rank in self._ranks if rank.engine]

    @property
    def leaders(self) -> list[Leader]:
        return [engine for engine in self.engines if isinstance(engine, Leader)]

    @property
    def failure(self) -> BaseException | None:
        """A rank's own error, if there is one, and otherwise its peers' report of it."""
        failures = [engine.failure for engine in self.engines if engine.failure]
        return min(failures, key=lambda error: isinstance(error, CommError), default=None)

    def check_alive(self) -> None:
        if self.failure is not None:
            raise RuntimeError(f"the engine has stopped: {self.failure!r}") from self.failure

    def metrics(self, rank: Rank) -> ScheduleMetrics:
        engine = self.leaders[rank.replica] if self._leading else rank.engine
        assert engine is not None
        figures = engine.board.read()
        arrivals = self.gateway.queues[rank.replica].arrivals if self._leading else figures["admitted_seqs"]
        idle_sessions = self.intake.sessions.count_idle(rank.replica)
        return ScheduleMetrics.of(figures, arrivals=arrivals, idle_sessions=idle_sessions)

    def sleep(self, *, keep_weights: bool) -> None:
        self.asleep = {"weights", "kv_cache"}
        self._updating &= keep_weights
        self.review()
        self._pause()
        self._on_every_rank("release", keep_weights)

    def wake_up(self, parts: Collection[str]) -> None:
        self.check_alive()
        try:
            if len(self.asleep.intersection(parts)) == 2:
                with suppress(MemoryError):  # one at a time, then, to wake what fits and name what does not
                    self._on_every_rank("restore", sorted(self.asleep))
                    self.asleep.clear()
            for part in ("weights", "kv_cache"):
                if part in parts and part in self.asleep:
                    self._on_every_rank("restore", [part])
                    self.asleep.remove(part)
        finally:
            self.review()

    def change_weights(self, write: Callable[[], None], *, finished: bool) -> None:
        """Call `write` when no request is running, and let none start until a change is `finished`."""
        self.check_alive()
        try:
            self._pause()
            self.check_alive()
            write()
            self._updating = not finished
            for rank in self._leading if finished else ():
                assert rank.store is not None
                rank.store.advance_version()
        finally:
            self.review()

    def write(self, bucket: Mapping[str, Any], host_bucket: Mapping[str, Any]) -> None:
        """The first rank reads the caller's arrays where they are, and the others from the host."""
        self._on_every_rank("write", host_bucket, first_arguments=(bucket,))

    def load_adapter(self, name: str, factors: Factors, host_factors: Factors) -> None:
        """Requests go on meanwhile, except that a rank on another node loads between two steps."""
        self.check_alive()
        adapter = self.adapters.new_id(name)
        try:
            if self._spans_nodes:
                self._on_every_rank("load_adapter", adapter, host_factors)
            else:
                self._load_here(adapter, factors, host_factors)
        except BaseException:
            self._drop_adapter(adapter)
            raise
        self._drop_adapter(self.adapters.publish(name, adapter))

    def unload_adapter(self, name: str) -> None:
        self._drop_adapter(self.adapters.withdraw(name))

    def unfilled(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._on_every_rank("unfilled") for name in names))

    def review(self) -> None:
        """Let requests in, hold them or refuse them, as the state of the weights and the cache now demands."""
        if not self._leading:
            return
        if self.asleep:
            obstacle = "the engine is asleep; call wake_up"
        elif unfilled := self.unfilled():
            obstacle = f"the weights are not all filled; update_weights must still bring {listing(unfilled)}"
        else:
            for rank, leader in zip(self._leading, self.leaders, strict=True):
                if rank.store and not self._updating:
                    leader.resume(rank.store.version)
            self.gateway.lift_refusal()
            return
        self.gateway.set_refusal(Status.INACTIVE, obstacle)
        self.gateway.cancel_all()

    def reset_prefix_cache(self) -> None:
        for leader in self.leaders:
            leader.forget(None)
            leader.catch_up()

    def stop_admitting(self) -> None:
        self.gateway.set_refusal(Status.INACTIVE, "the engine is closed", final=True)
        self.gateway.cancel_all()

    def join(self) -> None:
        """Wait for the engines to stop. Ctrl-C fails every node, rather than leave the others waiting for this one."""
        try:
            for engine in self.engines:
                engine.join()
        except BaseException as error:
            self._ranks[0].abort(error)
            raise

    def close(self) -> None:
        self.stop_admitting()
        try:
            self._close_engines()
        finally:
            self.intake.close()
            self._dropper.close(timeout=1.0)

    def _start_engines(self, grammars: Grammars) -> None:
        if len(self._ranks) == 1 or len(self._leading) == len(self._ranks):  # none waits for another here
            for rank in self._ranks:
                rank.start(self.gateway, grammars)
            return
        with ThreadPoolExecutor(len(self._ranks)) as pool:
            starts = [pool.submit(rank.start, self.gateway, grammars) for rank in self._ranks]
        if errors := [error for start in starts if (error := start.exception())]:
            raise min(errors, key=lambda error: isinstance(error, CommError))

    def _close_engines(self) -> None:
        with ExitStack() as steps:  # in reverse, each even if another fails
            steps.callback(self.gateway.close)
            for rank in self._ranks:
                steps.callback(rank.close_engine)
            for leader in self.leaders:
                leader.stop()
            self.join()

    def _load_here(self, adapter: int, factors: Factors, host_factors: Factors) -> None:
        for rank in self._ranks:
            with rank.device.activate():
                rank.load_adapter(adapter, factors if rank is self._ranks[0] else host_factors)

    def _drop_adapter(self, adapter: int) -> None:
        """A follower drops it in turn, after it has seen every request that named it."""
        if adapter and self.failure is None:  # a failed engine may have left kernels that read it
            self._on_every_rank("drop_adapter", adapter)

    def _pause(self) -> None:
        for task in [leader.pause() for leader in self.leaders]:
            task.wait()

    def _on_every_rank(self, name: str, *arguments: Any, first_arguments: tuple | None = None) -> list[Any]:
        """Call a method of `Rank` on this node's leaders and all their followers, and return the results."""
        tasks = [task for leader in self.leaders if (task := leader.call_followers(name, arguments))]
        results = []
        try:
            for rank in self._leading:
                own = first_arguments if first_arguments and rank is self._ranks[0] else arguments
                with rank.device.activate():
                    results.append(getattr(rank, name)(*own))
        finally:
            replies = [reply for task in tasks for reply in task.wait() or ()]
        for error, value in replies:
            if error:
                raise (MemoryError if error == "MemoryError" else RuntimeError)(value)
            results.append(value)
        return results
