"""Choosing a backend where there is no GPU."""

import pytest

from tmcy.backend import select


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("tmcy.backend.gpu.probe.why_unavailable", lambda index: "the driver is missing")


def test_auto_takes_the_cpu_and_says_why(caplog):
    assert select.open_device("auto").kind == "cpu"
    assert "the driver is missing" in caplog.text


def test_asking_for_the_cpu_is_silent(caplog):
    assert select.open_device("cpu").kind == "cpu"
    assert not caplog.text


def test_cuda_never_falls_back():
    with pytest.raises(RuntimeError, match="the driver is missing"):
        select.open_device("cuda")
