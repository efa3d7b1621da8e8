"""Fixtures for every test: the two backends, and models to run on them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from hypothesis import settings

from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import Checkpoint
from tmcy.backend.gpu.probe import why_unavailable
from tmcy.checkpoint import locate

os.environ.setdefault("TMCY_STRICT", "1")  # see ReferenceDevice; subprocesses inherit it
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Skip what is marked `gpu` where there is none."""
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy and (obstacle := why_unavailable()):
        for item in needy:
            item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Checkpoint]:
    """`write_checkpoint` without the directory. Equal arguments share one checkpoint, so do not edit it."""
    written: dict[str, Checkpoint] = {}

    def make(family: str = "llama", **options: Any) -> Checkpoint:
        key = json.dumps([family, options], sort_keys=True)
        if key not in written:
            written[key] = write_checkpoint(tmp_path_factory.mktemp(family), family, **options)
        return written[key]

    return make


@pytest.fixture(scope="session")
def tiny(make_checkpoint: Callable[..., Checkpoint]) -> Checkpoint:
    """A Llama of two layers and 512 tokens, with no tokenizer and no EOS."""
    return make_checkpoint()


@pytest.fixture(scope="session")
def tiny_chat(make_checkpoint: Callable[..., Checkpoint]) -> Checkpoint:
    """`tiny` with a tokenizer, a chat template and EOS 2."""
    return make_checkpoint(tokenizer=True)


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """Real weights, from the hub or from the directory that TMCY_TEST_SMOLLM2 names."""
    return locate(os.environ.get("TMCY_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def persistent_launches(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    """The tilings that the persistent GEMM is launched with, as if the card had six SMs: small matrices are wide."""
    tilings: list[Any] = []
    if not why_unavailable():
        from tmcy.backend.gpu import gemm

        choose, run = gemm.persistent_tiling, gemm.Gemm.run_persistent
        monkeypatch.setattr(gemm, "persistent_tiling", lambda *sizes: choose(*sizes[:3], 6))
        monkeypatch.setattr(gemm.Gemm, "run_persistent", lambda *a, **named: tilings.append(a[1]) or run(*a, **named))
    return tilings
