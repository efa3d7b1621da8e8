from __future__ import annotations

import numpy as np
import pytest

from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.driver import Driver


class Recorder(Driver):
    def __init__(self) -> None:
        self.copies: list[tuple[int, int, int, int]] = []

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.copies.append((target, source, nbytes, stream))


def test_copies_adjacent_on_both_sides_merge_and_empty_ones_vanish():
    driver = Recorder()
    batch = BatchCopy(driver)
    for entry in (100, 500, 8), (900, 900, 0), (108, 508, 4), (112, 600, 4), (200, 604, 4):
        batch.add(*entry)
    assert driver.copies == []
    batch.run(7)
    batch.run(7)
    assert driver.copies == [(100, 500, 12, 7), (112, 600, 4, 7), (200, 604, 4, 7)]


def test_staged_data_is_read_at_once_and_keeps_its_place_until_recycled():
    driver, staging = Recorder(), np.zeros(12, np.uint8)
    batch, data = BatchCopy(driver, staging), np.array([1, 2], np.int32)
    batch.stage(100, data)
    data[:] = 0
    batch.run(0)
    assert staging.view(np.int32).tolist() == [1, 2, 0]
    assert driver.copies == [(100, staging.ctypes.data, 8, 0)]
    with pytest.raises(BufferError, match="room for 4"):
        batch.stage(200, data)
    batch.recycle()
    assert batch.room == 12


def test_strided_data_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        BatchCopy(Recorder(), np.zeros(64, np.uint8)).stage(0, np.arange(4)[::2])
