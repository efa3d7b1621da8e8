"""Which GPU the probe looks at, on a stand-in for a driver with an old GPU 0 and a new GPU 1."""

from types import SimpleNamespace

import pytest

from tmcy.backend import select
from tmcy.backend.gpu import probe


@pytest.fixture
def driver(monkeypatch):
    def give(reference, value):
        reference._obj.value = value
        return 0

    cuda = SimpleNamespace(
        current=None,
        cuInit=lambda flags: 0,
        cuDriverGetVersion=lambda out: give(out, 13000),
        cuDeviceGetCount=lambda out: give(out, 2),
        cuCtxGetDevice=lambda out: 201 if cuda.current is None else give(out, cuda.current),
        cuDeviceGetAttribute=lambda out, attribute, index: give(out, (7, 9)[index]),
    )
    monkeypatch.setattr(probe.ctypes, "CDLL", lambda name: cuda)
    monkeypatch.setattr(probe, "find_spec", lambda name: name)
    return cuda


def test_the_gpu_that_is_asked_for_is_the_one_checked(driver):
    assert probe.why_unavailable(1) is None
    for index, obstacle in (0, "GPU 0 has compute capability 7"), (2, "GPU 2 was asked for"):
        with pytest.raises(RuntimeError, match=obstacle):
            select.open_device("cuda", index)


def test_by_default_the_calling_threads_gpu_is_checked(driver):
    assert "GPU 0 has compute capability 7" in probe.why_unavailable()
    driver.current = 1
    assert probe.why_unavailable() is None
