"""Makes the group of all ranks."""

from __future__ import annotations

from tmcy.comm.host_comm import HostComm
from tmcy.comm.meeting import Process


def open_world(local_ranks: int, *, nnodes: int = 1, node_rank: int | None = None, timeout: float) -> list[HostComm]:
    """An end of the group for each rank of this process. Rank `i` here is rank `node * local_ranks + i` of the world.

    With several nodes, each is one process of an MPI job, and all call this. A node's number is its
    MPI rank; `node_rank`, if given, must agree. `timeout` is in seconds.
    """
    node = Process(timeout=timeout) if nnodes == 1 else _join_job(nnodes, timeout)
    nodes = HostComm(node.meeting(0, range(nnodes)), node.index).all_gather((local_ranks, node_rank))
    for index, (ranks, claimed) in enumerate(nodes):
        if claimed not in (None, index):
            raise ValueError(
                f"node {index} was given node_rank={claimed}; leave it out, and the launcher's order holds"
            )
        if ranks != nodes[0][0]:
            raise ValueError(f"node 0 has {nodes[0][0]} rank(s) and node {index} has {ranks}; they must be alike")
    meeting = node.meeting(1, [home for home in range(nnodes) for _ in range(local_ranks)])
    return [HostComm(meeting, node.index * local_ranks + index) for index in range(local_ranks)]


def _join_job(nnodes: int, timeout: float) -> Process:
    try:
        from tmcy.comm.mpi import MpiLink
    except (ImportError, RuntimeError) as error:  # the second is mpi4py's, when it finds no MPI library
        raise RuntimeError(
            f"nnodes={nnodes} needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            'in tmcy\'s directory, run: pip install ".[cluster]" mpich'
        ) from error
    link = MpiLink(nnodes, timeout)
    return Process(link.index, nnodes, link, timeout)
