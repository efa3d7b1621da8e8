from collections.abc import Sequence
from typing import Any

import numpy as np

from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.driver import Driver

class Phase:
    def __init__(
        self,
        index: int,
        driver: Driver,
        uploads: BatchCopy,
        *,
        streams: Sequence[Any],
        events: Sequence[Any],
        plan: tuple[np.ndarray, int],
        draws: tuple[np.ndarray, int],
        logprobs: tuple[np.ndarray, int],
    ) -> None: ...
    @property
    def index(self) -> int: ...
    @property
    def uploads(self) -> BatchCopy: ...
