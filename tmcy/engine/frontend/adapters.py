"""Which adapter each name stands for, and which requests still use it."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable

from tmcy.checkpoint.fields import listing
from tmcy.core.checks import show

MAX_ADAPTERS = 1024
"""The most names at once. Each adapter reserves a range of the GPU's addresses."""


class AdapterRegistry:
    """Each load has a new id. A request holds the id that its name had when it was submitted. Safe from any thread.

    `publish` and `withdraw` return the id that they have left without a name or a user, or 0.

    Args:
        on_unused: called with an id that `release` has left so. It must not block.
    """

    def __init__(self, on_unused: Callable[[int], object]) -> None:
        self._on_unused = on_unused
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._named: dict[str, int] = {}
        self._holders: Counter[int] = Counter()  # requests, and the name

    @property
    def names(self) -> list[str]:
        return list(self._named.copy())

    def new_id(self, name: str) -> int:
        if len(self._named) >= MAX_ADAPTERS and name not in self._named:
            raise ValueError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one first")
        return next(self._ids)

    def publish(self, name: str, adapter: int) -> int:
        with self._lock:
            replaced, self._named[name] = self._named.get(name, 0), adapter
            self._holders[adapter] += 1
            return replaced and self._let_go(replaced)

    def withdraw(self, name: str) -> int:
        with self._lock:
            adapter = self._find(name)
            del self._named[name]
            return self._let_go(adapter)

    def acquire(self, name: str) -> int:
        """Raises ValueError for an unknown name."""
        with self._lock:
            self._holders[adapter := self._find(name)] += 1
            return adapter

    def release(self, adapter: int) -> None:
        if self._let_go(adapter):
            self._on_unused(adapter)

    def _let_go(self, adapter: int) -> int:
        with self._lock:
            self._holders[adapter] -= 1
            if self._holders[adapter]:
                return 0
            del self._holders[adapter]
            return adapter

    def _find(self, name: str) -> int:
        if not isinstance(name, str) or name not in self._named:
            known = f"the loaded ones are {listing(self._named)}" if self._named else "none is loaded"
            raise ValueError(f"there is no adapter {show(name)}; {known}")
        return self._named[name]
