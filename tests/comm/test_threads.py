import math

import pytest

from tests.comm import scenarios
from tests.comm.scenarios import on_every_rank
from tmcy.comm.host_comm import CommError, HostComm
from tmcy.comm.world import open_world


def test_a_group_of_one_answers_itself():
    comm = HostComm()
    assert (comm.rank, comm.n_ranks, comm.all_gather(5), comm.split(3).broadcast("a")) == (0, 1, [5], "a")


def test_threads_agree_on_every_collective():
    assert on_every_rank(scenarios.collectives, open_world(4, timeout=60)) == ["agreed"] * 4


def test_an_abort_in_a_child_group_reaches_every_rank():
    assert on_every_rank(scenarios.abort, open_world(4, timeout=60)) == ["the card fell out"] * 4


def test_a_silent_rank_is_named_and_cannot_come_back():
    first, second = open_world(2, timeout=0.01)
    for comm in (first, second):
        with pytest.raises(CommError, match="rank 1 did not answer within 0.01 s"):
            comm.barrier()


def test_nobody_waits_for_a_rank_that_has_closed():
    def scenario(comm):
        assert comm.all_gather(comm.rank) == [0, 1]
        if comm.rank:
            comm.close()
            return
        with pytest.raises(CommError, match="rank 1 has left"):
            comm.barrier(timeout=math.inf)

    on_every_rank(scenario, open_world(2, timeout=60))


def test_ranks_that_make_different_calls_are_told_so():
    def scenario(comm):
        with pytest.raises(CommError, match="rank 0 called broadcast from 0 while rank 1 called broadcast from 1"):
            comm.broadcast("mine", root=comm.rank)

    on_every_rank(scenario, open_world(2, timeout=60))
