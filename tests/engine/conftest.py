from __future__ import annotations

from collections.abc import Iterator

import pytest

from tests.engine.rig import Spy, spied
from tests.support.oracle import Checkpoint
from tests.support.serving import open_engine
from tmcy import TurboMind


@pytest.fixture
def engine(tiny: Checkpoint, device: str) -> Iterator[TurboMind]:
    with open_engine(tiny, device) as engine:
        yield engine


@pytest.fixture
def watched(tiny: Checkpoint, device: str) -> Iterator[tuple[TurboMind, Spy]]:
    with spied(tiny, device) as pair:
        yield pair
