from collections.abc import Iterable
from typing import Any

from tmcy.runtime.batch import PersistentBatch
from tmcy.runtime.shared_prefixes import SharedPrefixFinder

class Planner:
    def __init__(
        self,
        batch: PersistentBatch,
        sharing: SharedPrefixFinder,
        *,
        groups: int,
        window: int,
        max_tokens: int,
        max_samples: int,
        max_length: int,
        split_items: int,
        split_min_blocks: int,
        max_graph_tokens: int,
        recurrent: Iterable[int] = (),
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def bind(self, mirrors: Iterable[Any]) -> None: ...
    def arrays(self, phase: int, shape: dict[str, int]) -> dict[str, Any]: ...
