"""The facade: it wires the parts together and takes them through their life."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from tmcy.backend.interface import Device
from tmcy.backend.select import open_device
from tmcy.checkpoint import locate, read_config
from tmcy.checkpoint.fields import listing
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig, parse_engine_config
from tmcy.core.status import Status
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.engine import Engine
from tmcy.engine.gateway import Gateway
from tmcy.engine.intake import Intake
from tmcy.engine.limits import default_batch_size
from tmcy.engine.metrics import ScheduleMetrics
from tmcy.engine.model_request import ModelRequest
from tmcy.engine.weight_store import WeightStore
from tmcy.text.grammar import GrammarCompiler

logger = logging.getLogger(__name__)

Config = str | Mapping[str, Any] | TurbomindEngineConfig | None

_TAGS = {"weights": {"weights"}, "kv_cache": {"kv_cache"}, "default": {"weights", "kv_cache"}}


class TurboMind:
    """A model on a device, serving requests for token ids.

    `from_pretrained` gives one that is ready. By hand, the order is `create_weights`, perhaps
    `get_weights`, `process_weights` and `create_engine`. `index` is a rank, and so far always 0.
    Any thread may call any method. An engine that is dropped, or left open at exit, closes itself.

    Args:
        model_dir: a Hugging Face checkpoint's directory, or its id on the hub.
        config: a `TurbomindEngineConfig`, or its fields as a dict or JSON.
        ffi_ctx_factory: makes the context that each callback runs in.

    Attributes:
        config: the settings, with `session_len` and `max_batch_size` filled in.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        config: Config = "",
        ffi_ctx_factory: Callable[[], object] | None = None,
    ) -> None:
        given = parse_engine_config(config)
        if ffi_ctx_factory is not None and not callable(ffi_ctx_factory):
            raise TypeError(f"ffi_ctx_factory must be callable, not {checks.show(ffi_ctx_factory)}")
        reads_weights = given.load_format != "random" and not given.empty_init
        self.model_dir = locate(model_dir, given.revision, given.download_dir, weights=reads_weights)
        self.model_config = read_config(
            self.model_dir,
            dtype=given.dtype,
            hf_overrides=given.hf_overrides,
            rope_scaling_factor=given.rope_scaling_factor,
        )
        self.device: Device = open_device(given.device, *(given.devices or ()))
        self.config = replace(
            given,
            session_len=given.session_len or self.model_config.context_length,
            max_batch_size=given.max_batch_size or default_batch_size(self.device),
        )
        self._ffi_ctx_factory = ffi_ctx_factory
        self._lock = threading.RLock()
        self._store: WeightStore | None = None
        self._serving: _Serving | None = None
        self._processed = False
        self._cache_resident = True
        self._updating = False  # between the buckets of one update
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, _release, self._resources, os.getpid())

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], config: Config = "", ffi_ctx_factory: Callable[[], object] | None = None
    ) -> TurboMind:
        tm = cls(model, config, ffi_ctx_factory)
        try:
            tm.create_weights(0)
            tm.process_weights(0)
            tm.create_engine(0)
        except BaseException:
            tm.close()
            raise
        return tm

    def __enter__(self) -> TurboMind:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def create_weights(self, index: int) -> None:
        """Allocate the weights and, unless `empty_init`, fill them."""
        with self._lifecycle("create_weights", index):
            if self._store is not None:
                raise RuntimeError("create_weights has already been called")
            self._store = WeightStore(self.model_dir, self.model_config, self.device, self.config)
            self._resources.callback(_on_device, self.device, self._store.close)

    def get_weights(self, index: int) -> TensorMap:
        """The real storage, by Hugging Face name. After editing it, with no request running, call `process_weights`."""
        with self._lifecycle("get_weights", index):
            return self._awake_store("get_weights").lend()

    def process_weights(self, index: int) -> None:
        """Make the weights, with the caller's edits, ready to serve. Once there is an engine, this is an update."""
        with self._lifecycle("process_weights", index):
            store = self._awake_store("process_weights")
            self._change_weights(store, store.take_back, finished=True)
            self._processed = True

    def create_engine(self, index: int) -> None:
        """Allocate the workspace and the KV cache, and start serving."""
        with self._lifecycle("create_engine", index):
            if self._serving is not None:
                raise RuntimeError("create_engine has already been called")
            store = self._awake_store("create_engine")
            if not self._processed:
                raise RuntimeError("create_engine needs process_weights first")
            self._serving = _Serving(self, store)
            self._resources.callback(self._serving.close)
            if self.session_len < self._serving.engine.limits.session_len:
                logger.warning("The KV cache holds %d tokens, so session_len is cut to that", self.session_len)
            self._review()

    def create_request(self) -> ModelRequest:
        self._check_call("create_request")
        return ModelRequest(self._running("create_request").intake, self)

    def cancel_all(self) -> None:
        """Cancel every request, queued or running. Each keeps the tokens that it has."""
        self._running("cancel_all").gateway.cancel_all()

    def update_weights(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], *, finished: bool = True
    ) -> None:
        """Replace weights, by Hugging Face name, with NumPy or DLPack arrays. If one is unfit, none is written.

        Running requests finish on the old weights first. Waiting ones start on the new, and the prefix
        cache is emptied. To send one version in several buckets, pass `finished=False` with all but the
        last: no request starts in between. The arrays have been read on return.
        """
        with self._lifecycle("update_weights"):
            store = self._awake_store("update_weights")
            bucket = store.weights.check(named_tensors)
            self._change_weights(store, lambda: store.write(bucket), finished=finished)

    def missing_weights(self) -> list[str]:
        """The tensors that have yet to be filled. Requests are refused while there are any."""
        with self._lifecycle("missing_weights"):
            return self._created_store("missing_weights").unfilled()

    def sleep(self, index: int, level: int = 1) -> None:
        """Cancel every request and give back the device's memory. Level 1 keeps the weights on the host; 2 does not."""
        level = checks.integer("level", level, 1, 2)
        with self._lifecycle("sleep", index):
            serving, store = self._running("sleep"), self._created_store("sleep")
            self._cache_resident = False
            self._review()
            serving.engine.pause()
            serving.engine.release_memory()
            store.release(keep=level == 1)
            self._updating &= level == 1
            self._review()

    def wake_up(self, index: int, tags: Iterable[str] = ("default",)) -> None:
        """Take back memory: "weights", "kv_cache", or "default" for both. Serving resumes when both are awake."""
        listed = [checks.choice("a tag", tag, _TAGS) for tag in ([tags] if isinstance(tags, str) else tags)]
        if not listed:
            raise ValueError(f"wake_up needs at least one of the tags {', '.join(map(repr, _TAGS))}")
        parts = set().union(*(_TAGS[tag] for tag in listed))
        with self._lifecycle("wake_up", index):
            serving, store = self._running("wake_up"), self._created_store("wake_up")
            self._check_alive()
            try:
                if "weights" in parts:
                    store.restore()
                if "kv_cache" in parts and not self._cache_resident:
                    serving.engine.restore_memory()
                    self._cache_resident = True
            finally:
                self._review()

    def close(self) -> None:
        """Cancel every request and give everything back. Outputs stay readable. Closing again is harmless."""
        if self._serving is not None:
            self._serving.stop_admitting()  # or an update on another thread would wait for them to finish
        with self._lock:
            detached = self._finalizer.detach()
        if detached:
            self._resources.close()

    def get_schedule_metrics(self, index: int = 0) -> ScheduleMetrics | None:
        """The latest snapshot, or None without `enable_metrics`. It never waits for a step."""
        _check_index(index)
        serving = self._running("get_schedule_metrics")
        if not self.config.enable_metrics:
            return None
        figures = serving.engine.board.read()
        arrivals, idle_sessions = serving.gateway.queue.arrivals, serving.intake.sessions.count_idle()
        return ScheduleMetrics.of(figures, arrivals=arrivals, idle_sessions=idle_sessions)

    def memory_usage(self) -> dict[str, int]:
        """The bytes that "weights", "workspace" and "kv_cache" hold on the device now."""
        usage = dict.fromkeys(("weights", "workspace", "kv_cache"), 0)
        if self._finalizer.alive and self._store and self._store.resident:
            usage["weights"] = self._store.arena.nbytes
        if self._finalizer.alive and self._serving and self._cache_resident:
            usage.update(workspace=self._serving.engine.workspace.nbytes, kv_cache=self._serving.engine.cache.nbytes)
        return usage

    def is_dummy_node(self) -> bool:
        """Whether this node takes no requests. The only node always does."""
        return False

    @property
    def session_len(self) -> int:
        """The longest sequence: the config's, or what the KV cache holds if that is less."""
        return self._running("session_len").engine.session_len

    @property
    def vocab_size(self) -> int:
        return self.model_config.shape.vocab

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.model_config.eos_token_ids

    @property
    def weight_version(self) -> int:
        """0 for the checkpoint's weights. Each finished update takes the next number."""
        return self._created_store("weight_version").version

    @property
    def is_sleeping(self) -> bool:
        return not self._cache_resident or (self._store is not None and not self._store.resident)

    @property
    def failure(self) -> BaseException | None:
        """The exception that stopped the engine for good, or None while it is healthy."""
        return self._serving.engine.failure if self._serving else None

    def _change_weights(self, store: WeightStore, write: Callable[[], None], *, finished: bool) -> None:
        if self._serving is None:
            write()
            return
        self._check_alive()
        try:
            self._serving.engine.pause()
            self._check_alive()
            write()
            self._updating = not finished
            if finished:
                store.advance_version()
        finally:
            self._review()

    def _review(self) -> None:
        """Let requests in, hold them or refuse them, as the state of the weights and the cache now demands."""
        assert self._serving is not None and self._store is not None
        gateway, store = self._serving.gateway, self._store
        if self.is_sleeping:
            obstacle = "the engine is asleep; call wake_up"
        elif unfilled := store.unfilled():
            obstacle = f"the weights are not all filled; update_weights must still bring {listing(unfilled)}"
        else:
            if not self._updating:
                self._serving.engine.resume(store.version)
            gateway.lift_refusal()
            return
        gateway.set_refusal(Status.INACTIVE, obstacle)
        gateway.cancel_all()

    @contextmanager
    def _lifecycle(self, call: str, index: int = 0) -> Iterator[None]:
        _check_index(index)
        with self._lock, self.device.activate():
            self._check_call(call)
            yield

    def _check_call(self, call: str) -> None:
        if not self._finalizer.alive:
            raise RuntimeError(f"{call} was called after close")

    def _check_alive(self) -> None:
        if self.failure is not None:
            raise RuntimeError(f"the engine has stopped: {self.failure!r}") from self.failure

    def _created_store(self, call: str) -> WeightStore:
        if self._store is None:
            raise RuntimeError(f"{call} needs create_weights first")
        return self._store

    def _awake_store(self, call: str) -> WeightStore:
        store = self._created_store(call)
        if not store.resident:
            raise RuntimeError(f"{call} needs the weights awake: call wake_up(0, ['weights']) first")
        return store

    def _running(self, call: str) -> _Serving:
        if self._serving is None:
            raise RuntimeError(f"{call} needs create_engine first")
        return self._serving


class _Serving:
    """The parts that have threads. None refers to the facade, which can therefore be collected."""

    def __init__(self, tm: TurboMind, store: WeightStore) -> None:
        self._device = tm.device
        grammars = GrammarCompiler(tm.model_dir, tm.vocab_size, tm.eos_ids)
        self.gateway = Gateway(tm._ffi_ctx_factory)
        try:
            self.engine = Engine(self.gateway, store.weights, tm.device, grammars, tm.config)
        except BaseException:
            self.gateway.close()
            raise
        self.intake = Intake(
            self.gateway,
            self.engine,
            tm.device,
            tm.model_config,
            grammars,
            share_prefixes=tm.config.enable_prefix_caching,
        )

    def stop_admitting(self) -> None:
        self.gateway.set_refusal(Status.INACTIVE, "the engine is closed", final=True)
        self.gateway.cancel_all()

    def close(self) -> None:
        with ExitStack() as steps:  # in reverse, each even if another fails
            steps.callback(self.gateway.close)
            steps.callback(self.intake.close)
            steps.callback(_on_device, self._device, self.engine.close)
            self.stop_admitting()


def _check_index(index: int) -> None:
    if index != 0:
        raise IndexError(f"index must be 0, the only rank, not {checks.show(index)}")


def _on_device(device: Device, work: Callable[[], None]) -> None:
    with device.activate():
        work()


def _release(resources: ExitStack, pid: int) -> None:
    """Close an engine that was dropped, or is still open at exit."""
    if os.getpid() != pid:  # a forked child has none of the threads
        return
    if threading.current_thread().name.startswith("tmcy-"):  # closing waits for these threads
        threading.Thread(target=resources.close, name="closing-tmcy").start()
    else:
        resources.close()
