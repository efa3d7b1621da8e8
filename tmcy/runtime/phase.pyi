from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.driver import Driver

class TransferSize(IntEnum):
    PER_SAMPLE = 0
    PER_LOGPROB = 1
    WITH_OUTPUTS = 2

class Phase:
    uploads: BatchCopy
    def __init__(
        self, index: int, driver: Driver, uploads: BatchCopy, *, events: Sequence[Any], sampled: Any, logprobs: Any
    ) -> None: ...
    @property
    def index(self) -> int: ...
    def use_streams(self, upload: int, compute: int, download: int) -> None: ...
    def declare_download(self, mirror: Any, size: TransferSize) -> None: ...
    def upload(self) -> None: ...
    def fetch(self) -> None: ...
