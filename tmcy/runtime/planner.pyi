from typing import Any

from tmcy.runtime.batch_table import BatchTable

class Planner:
    def __init__(
        self,
        table: BatchTable,
        max_tokens: int,
        max_length: int,
        items: int,
        min_blocks: int,
        max_graph_tokens: int = 512,
    ) -> None: ...
    @property
    def capacity(self) -> int: ...
    @staticmethod
    def views(
        buffer: Any, tokens: int, decode_items: int, prefill_items: int, samples: int
    ) -> tuple[Any, Any, Any, Any, Any]: ...
