import numpy as np

from tmcy.runtime.progress import Progress

class BatchTable:
    def __init__(self, slots: int) -> None: ...
    @property
    def vacancies(self) -> int: ...
    def add(
        self,
        progress: Progress,
        keys: np.ndarray,
        *,
        max_length: int,
        space: int = 0,
        variant: int = 0,
        transient: bool = False,
        resumed: bool = False,
        logprobs: int = 0,
        processed: bool = False,
        guided: bool = False,
        patched_until: int = 0,
        tapped_from: int = ...,
        tapped_until: int = 0,
    ) -> int: ...
