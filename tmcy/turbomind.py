"""The facade: it wires the parts together, and sees that their life goes in order."""

from __future__ import annotations

import logging
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.backend.select import open_device
from tmcy.comm.world import open_world
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig, parse_engine_config
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.frontend.metrics import ScheduleMetrics
from tmcy.engine.frontend.model_request import ModelRequest
from tmcy.engine.ranks.node import Node
from tmcy.engine.ranks.rank import Rank
from tmcy.engine.worker.adapter_sources import DEFAULT_ADAPTER, locate_model, on_host, read_adapter
from tmcy.engine.worker.limits import default_batch_size
from tmcy.engine.worker.weight_store import WeightStore, drafter_checkpoint, model_config
from tmcy.models.determinism import check_determinism
from tmcy.models.drafters import with_draft_count
from tmcy.text.grammar import GrammarCompiler

logger = logging.getLogger(__name__)

Config = str | Mapping[str, Any] | TurbomindEngineConfig | None

_TAGS = {"weights": {"weights"}, "kv_cache": {"kv_cache"}, "default": {"weights", "kv_cache"}}


class TurboMind:
    """A model on one or more devices, serving requests for token ids.

    `from_pretrained` gives one that is ready. By hand, the order is `create_weights`, perhaps
    `get_weights`, `process_weights` and `create_engine`, each for every `index`: the number of a rank
    on this node. The ranks may take turns or have a thread each. Sleep, wake and updates reach all ranks.

    Any thread may call any method. An engine that is dropped, or left open at exit, closes itself.

    Args:
        model_dir: a Hugging Face checkpoint's directory, or its id on the hub. A PEFT adapter's brings its base model.
        config: a `TurbomindEngineConfig`, or its fields as a dict or JSON.
        ffi_ctx_factory: makes the context that each callback runs in.

    Attributes:
        config: the settings, with `session_len` and `max_batch_size` filled in.
        device: the first rank's.
        adapter_dir: the adapter that was opened in place of a model, or None. `model_dir` is then its base model.
        default_adapter: the adapter of requests that name none: "default" with an `adapter_dir`, else None.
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
        self.model_dir, adapter_dir = locate_model(model_dir, given)
        self.adapter_dir = adapter_dir
        self.default_adapter = DEFAULT_ADAPTER if adapter_dir else None
        self._first_adapters = ({DEFAULT_ADAPTER: adapter_dir} if adapter_dir else {}) | (given.adapters or {})
        self.model_config = model_config(self.model_dir, given)
        self._drafter = drafter_checkpoint(given, self.model_dir, self.model_config)
        if given.deterministic:
            check_determinism(self.model_config, given.session_len)
        devices = _open_devices(given)
        self.device = devices[0]
        self.config = replace(
            given,
            session_len=given.session_len or self.model_config.context_length,
            max_batch_size=given.max_batch_size or default_batch_size(self.device),
            speculative_config=given.speculation and with_draft_count(given.speculation, self._drafter),
        )
        if (given.session_len or 0) > (reach := self.model_config.context_length):
            logger.warning("session_len is %d, but the model is made for at most %d tokens", given.session_len, reach)
        world = open_world(len(devices), nnodes=given.nnodes, node_rank=given.node_rank, timeout=given.rank_timeout)
        self._ranks = [Rank(index, device, world[index], self.config) for index, device in enumerate(devices)]
        self._ffi_ctx_factory = ffi_ctx_factory
        self._lock = threading.RLock()
        self._node: Node | None = None
        self._awaiting_engine: set[int] = set()
        self._process = os.getpid()
        self._resources = ExitStack()
        for rank in self._ranks:
            self._resources.callback(rank.close)
        self._finalizer = weakref.finalize(self, _release, self._resources, self._process)

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], config: Config = "", ffi_ctx_factory: Callable[[], object] | None = None
    ) -> TurboMind:
        with ExitStack() as on_error:
            tm = on_error.enter_context(cls(model, config, ffi_ctx_factory))
            for step in (tm.create_weights, tm.process_weights, tm.create_engine):
                for index in range(tm.config.local_ranks):
                    step(index)
            on_error.pop_all()
        return tm

    def __enter__(self) -> TurboMind:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (self._node is None or self.is_dummy_node()):  # other nodes count on this one
            self._ranks[0].abort(error)
        self.close()

    def create_weights(self, index: int) -> None:
        """Allocate a rank's weights and, unless `empty_init`, fill them."""
        with self._lifecycle("create_weights", index) as rank:
            if rank.store is not None:
                raise RuntimeError("create_weights has already been called")
            config = self.config
            rank.store = WeightStore(
                self.model_dir, self.model_config, rank.device, config, rank.position, config.tp, self._drafter
            )

    def get_weights(self, index: int) -> TensorMap:
        """A rank's real storage, by Hugging Face name. Edit it with no request running, then call `process_weights`."""
        with self._lifecycle("get_weights", index) as rank:
            return _awake_store(rank, "get_weights").lend()

    def process_weights(self, index: int) -> None:
        """Make a rank's weights, with the caller's edits, ready to serve. Once there is an engine, it is an update."""
        with self._lifecycle("process_weights", index) as rank:
            store = _awake_store(rank, "process_weights")
            if self._node is None:
                store.take_back()
            else:
                self._leading_node("process_weights").change_weights(store.take_back, finished=True)
            rank.processed = True

    def create_engine(self, index: int) -> None:
        """Allocate the workspace and the KV cache, and start serving. With several ranks, the last call does it all."""
        with self._lifecycle("create_engine", index) as rank:
            if self._node is not None or index in self._awaiting_engine:
                raise RuntimeError("create_engine has already been called")
            _awake_store(rank, "create_engine")
            if not rank.processed:
                raise RuntimeError("create_engine needs process_weights first")
            if len(self._awaiting_engine) + 1 < len(self._ranks):
                self._awaiting_engine.add(index)
                return
            weights, download_dir = _awake_store(self._ranks[0], "create_engine").weights, self.config.download_dir
            adapters = {
                name: read_adapter(source, None, weights, rank.device, download_dir)
                for name, source in self._first_adapters.items()
            }
            grammars = GrammarCompiler(self.model_dir, self.vocab_size, self.eos_ids)
            self._resources.callback(grammars.close)
            self._node = Node(self._ranks, self.model_config, self.config, grammars, self._ffi_ctx_factory, adapters)
            self._resources.callback(self._node.close)
            if self.session_len < self._node.engines[0].limits.session_len:
                logger.warning("The KV cache holds %d tokens, so session_len is cut to that", self.session_len)
            self._node.review()

    def create_request(self) -> ModelRequest:
        self._check_open("create_request")
        return ModelRequest(self._running("create_request").intake, self, self.default_adapter)

    def cancel_all(self) -> None:
        """Cancel every request, queued or running. Each keeps the tokens that it has."""
        self._running("cancel_all").gateway.cancel_all()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests go on, and keep the blocks that they hold."""
        self._leading_node("reset_prefix_cache").reset_prefix_cache()

    def update_weights(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], *, finished: bool = True
    ) -> None:
        """Replace weights, by Hugging Face name, with whole NumPy or DLPack arrays. If one is unfit, none is written.

        Running requests finish on the old weights first. Waiting ones start on the new, and the prefix
        cache is emptied. To send one version in several buckets, pass `finished=False` with all but the
        last: no request starts in between. The arrays have been read on return.
        """
        with self._lifecycle("update_weights") as first:
            stores = [_awake_store(rank, "update_weights") for rank in self._ranks]
            bucket = on_host = stores[0].weights.check(_as_pairs(named_tensors))
            if len(self._ranks) > 1 or self.config.tp > 1:
                device = first.device
                on_host = {name: device.to_host(x) if device.holds(x) else x for name, x in bucket.items()}
            if self._node is not None:
                node = self._leading_node("update_weights")
                node.change_weights(lambda: node.write(bucket, on_host), finished=finished)
                return
            for rank in self._ranks:
                with rank.device.activate():
                    rank.write(bucket if rank is first else on_host)

    def load_adapter(self, name: str, source: Any, config: Any = None) -> None:
        """Load a LoRA adapter, or replace the one of that name. Other requests go on, and keep their versions.

        Args:
            source: a directory that PEFT has saved, its id on the hub, or its NumPy or DLPack arrays by name.
                They have been read on return.
            config: for arrays, PEFT's `LoraConfig` or its fields as a dict. Without one, every scale is 1.
        """
        checks.name("an adapter's name", name)
        with self._lifecycle("load_adapter") as first:
            node, weights = self._leading_node("load_adapter"), _awake_store(first, "load_adapter").weights
            device, alone = first.device, len(self._ranks) == self.config.tp == 1
            with closing(device.arena()) as staging:
                factors = read_adapter(
                    source, config, weights, device, self.config.download_dir, staging if alone else None
                )
                node.load_adapter(name, factors, factors if alone else on_host(factors, device))

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter's name. Its memory is freed when the requests that have it have ended."""
        with self._lifecycle("unload_adapter"):
            self._leading_node("unload_adapter").unload_adapter(name)

    def missing_weights(self) -> list[str]:
        """The tensors that some rank has yet to get. Requests are refused while there are any."""
        with self._lifecycle("missing_weights"):
            if self._node is not None and not self.is_dummy_node():
                return self._node.unfilled()
            stores = [_created_store(rank, "missing_weights") for rank in self._ranks]
            return list(dict.fromkeys(name for store in stores for name in store.unfilled()))

    def sleep(self, index: int = 0, level: int = 1) -> None:
        """Cancel every request and give back the device memory. Level 1 keeps the weights on the host; 2 does not."""
        level = checks.integer("level", level, 1, 2)
        with self._lifecycle("sleep", index):
            self._leading_node("sleep").sleep(keep_weights=level == 1)

    def wake_up(self, index: int = 0, tags: Iterable[str] = ("default",)) -> None:
        """Take back memory: "weights", "kv_cache", or "default" for both. Serving resumes when both are awake."""
        listed = [checks.choice("a tag", tag, _TAGS) for tag in ([tags] if isinstance(tags, str) else tags or ())]
        if not listed:
            raise ValueError(f"wake_up needs at least one of the tags {', '.join(map(repr, _TAGS))}")
        with self._lifecycle("wake_up", index):
            self._leading_node("wake_up").wake_up({part for tag in listed for part in _TAGS[tag]})

    def is_dummy_node(self) -> bool:
        """Whether this node only computes, for a model whose first rank and queue are on another."""
        return self._ranks[0].position != 0

    def join(self) -> None:
        """On a dummy node: compute until the leading node closes. Raises RuntimeError if a rank fails."""
        node = self._running("join")
        if not self.is_dummy_node():
            raise RuntimeError("join is for a dummy node; this one takes requests until it is closed")
        node.join()
        node.check_alive()

    def close(self) -> None:
        """Cancel every request and give everything back. Outputs stay readable. Closing again is harmless.

        A dummy node first waits for its leading node to close.
        """
        if os.getpid() != self._process:  # a forked child has none of the threads, and owns nothing
            return
        if self._node is not None:
            self._node.stop_admitting()  # or an update on another thread would wait for them to finish
        with self._lock:
            detached = self._finalizer.detach()
        if detached:
            self._resources.close()

    def get_schedule_metrics(self, index: int = 0) -> ScheduleMetrics | None:
        """The latest snapshot of that rank's replica, or None without `enable_metrics`. It never waits for a step."""
        rank, node = self._rank(index), self._running("get_schedule_metrics")
        return node.metrics(rank) if self.config.enable_metrics else None

    def memory_usage(self, index: int = 0) -> dict[str, int]:
        """The bytes that "weights" (with adapters), "workspace" and "kv_cache" hold on that rank's device now."""
        usage = self._rank(index).memory_usage()
        return usage if self._finalizer.alive else dict.fromkeys(usage, 0)

    @property
    def session_len(self) -> int:
        """The longest sequence: the config's, or what the smallest KV cache holds if that is less."""
        return min(engine.session_len for engine in self._running("session_len").engines)

    @property
    def vocab_size(self) -> int:
        return self.model_config.shape.vocab

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.model_config.eos_token_ids

    @property
    def adapter_names(self) -> list[str]:
        return self._node.adapters.names if self._node else []

    @property
    def weight_version(self) -> int:
        """0 for the checkpoint's weights. Each finished update takes the next number."""
        return _created_store(self._ranks[0], "weight_version").version

    @property
    def is_sleeping(self) -> bool:
        return bool(self._node and self._node.asleep) or any(rank.is_sleeping for rank in self._ranks)

    @property
    def failure(self) -> BaseException | None:
        """The exception that stopped the engine for good, or None while it is healthy."""
        return self._node.failure if self._node else None

    @contextmanager
    def _lifecycle(self, call: str, index: int = 0) -> Iterator[Rank]:
        checks.same_process(self._process, call)
        rank = self._rank(index)
        with self._lock, rank.device.activate():
            self._check_open(call)
            yield rank

    def _rank(self, index: int) -> Rank:
        if not isinstance(index, numbers.Integral) or index not in range(len(self._ranks)):
            allowed = f"0 to {len(self._ranks) - 1}" if len(self._ranks) > 1 else "0, the only rank"
            raise IndexError(f"index must be {allowed} on this node, not {checks.show(index)}")
        return self._ranks[index]

    def _check_open(self, call: str) -> None:
        if not self._finalizer.alive:
            raise RuntimeError(f"{call} was called after close")

    def _running(self, call: str) -> Node:
        checks.same_process(self._process, call)
        if self._node is None:
            raise RuntimeError(f"{call} needs create_engine first" + ", for every index" * (len(self._ranks) > 1))
        return self._node

    def _leading_node(self, call: str) -> Node:
        node = self._running(call)
        if self.is_dummy_node():
            raise RuntimeError(f"this is a dummy node; call {call} on its leading node, which does it for every rank")
        return node


def _open_devices(config: TurbomindEngineConfig) -> list[Device]:
    open_one = partial(open_device, invariant=config.deterministic)
    if config.devices is None and config.local_ranks == 1:
        return [open_one(config.device)]
    first, *others = config.devices or range(config.local_ranks)
    device = open_one(config.device, first)
    return [device, *(open_one(device.kind, index) for index in others)]


def _as_pairs(named_tensors: Any) -> list[tuple[str, Any]]:
    items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    pairs = list(items) if isinstance(items, Iterable) else [items]
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"update_weights takes a dict of arrays, or (name, array) pairs; not {checks.show(pair)}")
    return pairs


def _created_store(rank: Rank, call: str) -> WeightStore:
    if rank.store is None:
        raise RuntimeError(f"{call} needs create_weights first")
    return rank.store


def _awake_store(rank: Rank, call: str) -> WeightStore:
    store = _created_store(rank, call)
    if not store.resident:
        raise RuntimeError(f"{call} needs the weights awake: call wake_up(0, ['weights']) first")
    return store


def _release(resources: ExitStack, pid: int) -> None:
    """Close an engine that was dropped, or is still open at exit."""
    if os.getpid() != pid:  # a forked child has none of the threads
        return
    if threading.current_thread().name.startswith("tmcy-"):  # closing waits for these threads
        threading.Thread(target=resources.close, name="closing-tmcy").start()
    else:
        resources.close()
