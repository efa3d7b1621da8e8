"""Two nodes of one rank each, started by mpiexec on this machine. On a GPU they share it, through NCCL."""

from __future__ import annotations

import json
import subprocess
import sys

import numpy as np

from tests.comm.test_mpi import MPIEXEC
from tests.engine.rig import ROOT
from tests.parallel import workload
from tests.support.serving import open_engine


def launch(scenario, checkpoint, device, folder, *options):
    """The exit status, and each node's report. A node writes its report after it has closed its engine."""
    program = [sys.executable, "-m", "tests.parallel.node", scenario, checkpoint.path, device, folder]
    command = [MPIEXEC if MPIEXEC.exists() else "mpiexec", *options, "-n", "2", *program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150, stdin=subprocess.DEVNULL)
    print(result.stdout, result.stderr)
    paths = [folder / f"node{node}.json" for node in range(2)]
    return result.returncode, *(json.loads(path.read_text()) if path.exists() else None for path in paths)


def test_a_leader_and_a_dummy_node_give_what_one_rank_gives_through_sleep_and_an_update(tiny_chat, device, tmp_path):
    with open_engine(tiny_chat, device, **workload.SETTINGS) as engine:
        expected = workload.run(engine)
    status, leader, dummy = launch("serve", tiny_chat, device, tmp_path)
    assert status == 0 and leader["replays"] > 0
    assert dummy == {"status": "NO_QUEUE", "steps": leader["steps"]}
    workload.assert_same(leader["results"], expected, device)
    assert leader["woken"] == leader["before"]
    np.testing.assert_allclose(leader["doubled"], 2 * np.array(leader["before"]), atol=1e-3)


def test_a_silent_dummy_node_fails_every_request_within_the_timeout(tiny_chat, device, tmp_path):
    status, leader, dummy = launch("freeze-dummy", tiny_chat, device, tmp_path)
    assert status != 0 and dummy is None
    assert leader["statuses"] == ["FAIL"] and " s" in leader["error"]


def test_a_silent_leader_fails_its_dummy_node(tiny_chat, tmp_path):
    status, leader, dummy = launch("freeze-leader", tiny_chat, "cpu", tmp_path)
    assert status != 0 and leader is None and "3 s" in dummy["error"]


def test_a_killed_node_ends_the_job(tiny_chat, tmp_path):
    """Most launchers kill the survivor at once. One that it outlives must have failed its requests."""
    status, leader, dummy = launch("kill-dummy", tiny_chat, "cpu", tmp_path)
    assert status != 0 and dummy is None
    assert leader is None or leader["statuses"] == ["FAIL"]
