"""A buffer that exists on both sides of the bus."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device


class Mirror:
    """An int32 array in pinned memory and its twin on the device, with their addresses."""

    def __init__(self, device: Device, arena: Arena, shape: tuple[int, ...]) -> None:
        self.host = device.pinned(shape, np.int32)
        self.device = arena.empty(shape, np.int32)
        self.host_address = device.address(self.host)
        self.device_address = device.address(self.device)
