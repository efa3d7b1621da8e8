"""What every rank does in a test, whether the others are threads or processes.

Under mpiexec: python -m tests.comm.scenarios SCENARIO LOCAL_RANKS
"""

import math
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tmcy.comm.host_comm import CommError
from tmcy.comm.world import open_world


def on_every_rank(scenario, comms):
    with ThreadPoolExecutor(len(comms)) as pool:
        return list(pool.map(scenario, comms))


def collectives(comm):
    """For a world of four."""
    rank = comm.rank
    for step in range(100):  # a quick rank must not overwrite what a slow one has yet to read
        assert comm.all_gather((step, rank)) == [(step, other) for other in range(4)]
    comm.barrier(timeout=math.inf)
    assert [comm.all_reduce(rank + 1, op) for op in ("sum", "min", "max")] == [10, 1, 4]
    assert comm.all_reduce(np.array([rank, -rank]), "max").tolist() == [3, 0]
    large = np.arange(3_000_000).reshape(1000, -1).astype(bfloat16)[:, ::2]
    received = comm.broadcast({"weights": large} if rank == 2 else object(), root=2)["weights"]
    assert received.dtype == bfloat16 and np.array_equal(received, large)

    across, beside = comm.split(rank % 2, key=-rank), comm.split(rank // 2)
    assert (across.n_ranks, across.rank, beside.rank) == (2, 1 - rank // 2, rank % 2)
    for _ in range(20 * (1 + rank % 2)):  # the two groups go at their own pace
        assert across.all_gather(rank) == [2 + rank % 2, rank % 2]
    assert beside.is_same_process and beside.broadcast(rank) == rank // 2 * 2
    assert across.split(rank).all_gather("alone") == ["alone"]
    return "agreed"


def abort(comm):
    with pytest.raises(CommError) as raised:
        pair = comm.split(comm.rank // 2)
        if comm.rank == 3:
            pair.abort("the card fell out")
        comm.barrier(timeout=math.inf)
    with pytest.raises(CommError, match=str(raised.value)):
        comm.all_gather("later")
    with pytest.raises(CommError, match=str(raised.value)):
        comm.check()
    return str(raised.value)


def freeze(comm):
    comm.barrier()
    if comm.rank == 1:
        signal.raise_signal(signal.SIGSTOP)  # the launcher does not notice this, as it would not a cut cable
    with pytest.raises(CommError) as raised:
        comm.barrier(timeout=1)
    return str(raised.value)


if __name__ == "__main__":
    from tmcy.comm import mpi

    mpi.PIECE_BYTES = 1_000_000
    world = open_world(int(sys.argv[2]), nnodes=2, timeout=60)
    for end, result in zip(world, on_every_rank(globals()[sys.argv[1]], world), strict=True):
        os.write(1, f"rank {end.rank}: {result}\n".encode())
