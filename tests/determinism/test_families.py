"""Families whose layers take other paths through the ops: windows, sinks, more norms, shared caches and routers."""

import json

import pytest

from tests.determinism.runs import differing_runs
from tests.determinism.test_engine import prompts_for
from tests.support.families import CONFIGS


@pytest.mark.parametrize("name", ["olmo3", "gemma4-moe", "gemma4-e2b", "gpt-oss", "glm-4.5, groups"])
def test_a_family_keeps_every_bit(tmp_path, device, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    settings = {"device": device, "deterministic": True, "load_format": "random", "session_len": 600}
    assert not differing_runs(tmp_path, settings, prompts_for(device), 8)
