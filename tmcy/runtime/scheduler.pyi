from tmcy.runtime.batch import PersistentBatch
from tmcy.runtime.cache.manager import CacheManager
from tmcy.runtime.draft_policy import DraftPolicy
from tmcy.runtime.metrics_board import MetricsBoard

class Scheduler:
    def __init__(
        self, batch: PersistentBatch, cache: CacheManager, policy: DraftPolicy, *, prefill_budget: int, short_step: int
    ) -> None: ...
    @property
    def batch(self) -> PersistentBatch: ...
    @property
    def cache(self) -> CacheManager: ...
    @property
    def board(self) -> MetricsBoard: ...
