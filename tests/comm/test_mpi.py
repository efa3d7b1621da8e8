"""Two processes on this machine, started by mpiexec."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")


def launch(*arguments, processes=2):
    command = [MPIEXEC if MPIEXEC.exists() else "mpiexec", "-n", str(processes), sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)


def reports(result):
    return sorted(line for line in result.stdout.splitlines() if line.startswith("rank "))


def test_two_nodes_of_two_threads_agree_on_every_collective():
    result = launch("-m", "tests.comm.scenarios", "collectives", "2")
    assert (result.returncode, reports(result)) == (0, [f"rank {rank}: agreed" for rank in range(4)]), result.stderr


def test_an_abort_crosses_nodes_and_both_exit_cleanly():
    result = launch("-m", "tests.comm.scenarios", "abort", "2")
    assert (result.returncode, reports(result)) == (0, [f"rank {rank}: the card fell out" for rank in range(4)])


def test_a_frozen_node_fails_the_other_which_then_ends_the_job():
    result = launch("-m", "tests.comm.scenarios", "freeze", "1")
    assert result.returncode != 0 and reports(result) == ["rank 0: node 1 did not answer within 1 s"]


def test_a_wrong_launch_is_explained():
    script = "from tmcy.comm.world import open_world; open_world(1, nnodes=2, node_rank=0, timeout=60)"
    assert "the MPI job has 1 process(es)" in launch("-c", script, processes=1).stderr
    assert "node 1 was given node_rank=0" in launch("-c", script).stderr
