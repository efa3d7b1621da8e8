"""`Collectives` through the host's own communicator."""

from __future__ import annotations

from functools import reduce

import numpy as np

from tmcy.backend.collectives import Group
from tmcy.backend.reference.streams import HostDriver, Queueing, queued


class ReferenceCollectives(Queueing):
    """Each op meets its peers when its stream gets to it. It sends a copy, which ranks in one process share."""

    def __init__(self, driver: HostDriver, group: Group) -> None:
        super().__init__(driver)
        self._group = group

    @queued
    def all_reduce(self, x: np.ndarray) -> None:
        x[...] = reduce(np.add, self._group.all_gather(x.copy()))

    @queued
    def all_gather(self, x: np.ndarray, *, out: np.ndarray) -> None:
        out[...] = np.concatenate(self._group.all_gather(x.copy()), axis=1)

    def abort(self) -> None:
        """Aborting the group has already done it."""

    def close(self) -> None:
        """The group is its owner's to close."""
