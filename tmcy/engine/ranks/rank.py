"""One device's share of the work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.comm.host_comm import HostComm
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.ranks.follower import Follower
from tmcy.engine.ranks.leader import Leader
from tmcy.engine.ranks.rank_engine import RankEngine
from tmcy.engine.worker.executor import RankGroups
from tmcy.engine.worker.limits import SLOW, Limits, size_text
from tmcy.engine.worker.weight_store import WeightStore
from tmcy.generation.guided_decoding import Grammars
from tmcy.models.lora.peft import Factors


class Rank:
    """A device, with its part of the weights and its engine. `tp` consecutive ranks hold one replica of the model.

    `release`, `restore`, `write` and `unfilled` are the lifecycle calls that reach every rank: on a leader
    from the caller's thread, and on a follower through `call_for_leader`, wherever it runs. They need it idle.
    `load_adapter` and `drop_adapter` reach every rank likewise, while it serves.

    Attributes:
        position: its number within its replica; 0 leads.
        replica: its replica's number on this node.
    """

    def __init__(self, index: int, device: Device, world: HostComm, config: TurbomindEngineConfig) -> None:
        self.device, self.world = device, world
        self.position, self.replica = world.rank % config.tp, index // config.tp
        self.processed = False
        self.cache_resident = True
        self.store: WeightStore | None = None
        self.engine: RankEngine | None = None
        self._config = config

    @property
    def is_sleeping(self) -> bool:
        return not self.cache_resident or (self.store is not None and not self.store.resident)

    def start(self, gateway: Gateway, grammars: Grammars) -> None:
        """Make the engine. All ranks do so at the same time."""
        assert self.store is not None
        config = self._config
        try:
            groups = RankGroups(*(HostComm() for _ in RankGroups._fields))
            if config.tp > 1:
                self.world.barrier(SLOW * config.rank_timeout)
                groups = RankGroups(*(self.world.split(self.world.rank // config.tp) for _ in RankGroups._fields))
            common = self.store, self.device, grammars, config, groups
            with self.device.activate():
                if self.position == 0:
                    self.engine = Leader(*common, gateway=gateway, replica=self.replica)
                else:
                    self.engine = Follower(*common, call=self.call_for_leader)
            self.engine.start_with(groups, config.rank_timeout)
        except BaseException as error:
            self.abort(error)
            raise

    def release(self, keep_weights: bool) -> None:
        assert self.engine is not None and self.store is not None
        self.cache_resident = False
        with self._meanwhile(partial(self.store.release, keep=keep_weights)):
            self.engine.release_memory()

    def restore(self, parts: Collection[str]) -> None:
        """If the weights find no room, the cache gives its own back."""
        assert self.engine is not None and self.store is not None
        if "kv_cache" not in parts:
            self.store.restore()
            return
        try:
            with self._meanwhile(self.store.restore) if "weights" in parts else nullcontext():
                self.engine.restore_memory()
        except BaseException:
            self.cache_resident = False
            self.engine.release_memory()
            raise
        self.cache_resident = True

    def write(self, bucket: Mapping[str, Any]) -> None:
        assert self.store is not None
        self.store.write(self.store.weights.check(bucket))

    def unfilled(self) -> list[str]:
        assert self.store is not None
        return self.store.unfilled()

    def load_adapter(self, adapter: int, factors: Factors) -> None:
        assert self.store is not None
        limits = Limits.of(self._config)
        try:
            self.store.weights.adapters.load(
                adapter, factors, max_tokens=limits.max_tokens, slots=limits.max_batch_size
            )
        except MemoryError as error:
            raise MemoryError(
                f"{self.device.name} has {size_text(self.device.free_bytes())} free, too little for the adapter "
                f"({error}); unload another, or start with a lower cache_max_entry_count"
            ) from error

    def drop_adapter(self, adapter: int) -> None:
        assert self.store is not None
        self.store.weights.adapters.drop(adapter)

    def call_for_leader(self, name: str, arguments: tuple) -> tuple[str | None, Any]:
        """(None, the result), or an exception's type and text. A call that fails can be repeated."""
        try:
            return None, getattr(self, name)(*arguments)
        except Exception as error:
            return type(error).__name__, f"rank {self.world.rank}: {error}"

    def memory_usage(self) -> dict[str, int]:
        store, engine = self.store, self.engine if self.cache_resident else None
        return {
            "weights": store.nbytes if store and store.resident else 0,
            "workspace": engine.workspace.nbytes if engine else 0,
            "kv_cache": engine.cache.nbytes if engine else 0,
        }

    def close_engine(self) -> None:
        if self.engine is not None:
            with self.device.activate():
                self.engine.close()

    def abort(self, error: BaseException) -> None:
        """Fail the ranks that would otherwise wait for this one."""
        if self._config.tp > 1:
            self.world.abort(f"rank {self.world.rank} gave up: {type(error).__name__}: {error}")

    def close(self) -> None:
        """After `close_engine`."""
        if self.store is not None:
            with self.device.activate():
                self.store.close()

    @contextmanager
    def _meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """Do `work` on another thread, on this one's stream: the weights cross the bus while the cache is mapped."""
        stream = self.device.current_stream()

        def on_device() -> None:
            with self.device.activate(stream):
                work()

        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(on_device)
            yield
        done.result()
