"""The moments at which a module acts."""

from __future__ import annotations

from enum import IntEnum


class BatchOp(IntEnum):
    """The first argument of each module's `run(op, phase, env)`. A module ignores those it has no work for."""

    ADD = 0  # requests get slots
    SETUP = 1  # host state goes to the phase's pinned buffers, and from there to the device
    PREPARE = 2  # device work that comes before the layers
    FORWARD = 3  # the layers, the head and generation
    UNPREP = 4  # device work that comes after them
    FETCH = 5  # results go to the phase's pinned buffers
    UPDATE = 6  # results reach their requests
    DEL = 7  # requests give up their slots
