"""`Link` over MPI. Each process of the job is a node.

No call here blocks, since MPI has no timeouts: a wait is a poll, which the caller may give up.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from tmcy.comm.encoding import Decoder, encode
from tmcy.comm.meeting import CommError

PIECE_BYTES = 2**30
"""Before version 4, MPI counts in 32 bits."""

_FAILURE_TAG = 0  # a group's messages carry its tag plus one

_mpi_lock = threading.RLock()  # with it, MPI need not allow two threads at once
_unfinished: list[Any] = []  # transfers that were given up, whose memory MPI may still touch


class MpiLink:
    """Every node makes one at the same point of its program."""

    def __init__(self, nodes: int, timeout: float) -> None:
        if MPI.COMM_WORLD.size != nodes:
            raise ValueError(
                f"nnodes is {nodes}, but the MPI job has {MPI.COMM_WORLD.size} process(es); "
                f"start one on each node, as with `mpiexec -n {nodes}` or `srun --ntasks {nodes}`"
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RuntimeError("MPI was initialised for one thread only, and the engine calls it from its own")
        self.index: int = MPI.COMM_WORLD.rank
        self._others = [node for node in range(nodes) if node != self.index]
        # A communicator of its own, never freed: a message left over from a failure then reaches no later world.
        with _mpi_lock:
            self._comm, request = MPI.COMM_WORLD.Idup()
        deadline = time.monotonic() + timeout
        while not _are_done([request]):
            if time.monotonic() > deadline:
                self.give_up()
                raise CommError(f"the other nodes did not join within {timeout:g} s")
            time.sleep(0.001)

    def exchange(self, tag: int, peers: Sequence[int], value: Any, wait: Callable[[list[int]], None]) -> list[Any]:
        text, buffers = encode(value)
        trades: list[_Trade] = []
        try:
            for peer in peers:
                trades.append(_Trade(self._comm, peer, tag + 1, [text, *_pieces(buffers)]))
            while silent := [trade.peer for trade in trades if not trade.advance()]:
                wait(silent)
        except BaseException as error:
            _unfinished.append(trades)
            if isinstance(error, MPI.Exception):
                self.give_up()
                raise CommError(f"another node cannot be reached: {error.Get_error_string().splitlines()[0]}") from None
            raise
        return [trade.value() for trade in trades]

    def announce(self, reason: str) -> None:
        with _mpi_lock:
            for node in self._others:
                try:
                    _unfinished.append(self._comm.Isend(reason[:2000].encode(errors="replace"), node, _FAILURE_TAG))
                except MPI.Exception:  # that node is the one that failed
                    self.give_up()

    def announcement(self) -> str | None:
        text = _take(self._comm, MPI.ANY_SOURCE, _FAILURE_TAG)
        if text is None:
            return None
        content, request = text
        with _mpi_lock:
            request.Wait()  # it is short, so it came whole
        return content.decode()

    def give_up(self) -> None:
        set_abort_status(1)  # at exit, MPI_Abort takes the place of MPI_Finalize, which would wait for ever


class _Trade:
    """One value each way with one peer. A value is its text and then its buffers, and MPI keeps them in order."""

    def __init__(self, comm: Any, peer: int, tag: int, messages: list[Any]) -> None:
        self.peer = peer
        self._comm, self._tag = comm, tag
        with _mpi_lock:
            self._transfers = [comm.Isend([message, MPI.BYTE], peer, tag) for message in messages]
        self._text: tuple[bytearray, Any] | None = None
        self._decoder: Decoder | None = None

    def advance(self) -> bool:
        """Takes what has arrived, and says whether both values have got across."""
        if self._decoder is None:
            self._text = self._text or _take(self._comm, self.peer, self._tag)
            if self._text is None or not _are_done([self._text[1]]):
                return False
            self._decoder = Decoder(self._text[0])
            with _mpi_lock:
                for piece in _pieces(self._decoder.buffers):
                    self._transfers.append(self._comm.Irecv([piece, MPI.BYTE], self.peer, self._tag))
        return _are_done(self._transfers)

    def value(self) -> Any:
        assert self._decoder is not None
        return self._decoder.value()


def _take(comm: Any, source: int, tag: int) -> tuple[bytearray, Any] | None:
    """If a message is waiting, the buffer that it is being received into, and the request."""
    status = MPI.Status()
    with _mpi_lock:
        if not (message := comm.Improbe(source, tag, status)):
            return None
        content = bytearray(status.Get_count(MPI.BYTE))
        return content, message.Irecv([content, MPI.BYTE])


def _are_done(requests: list[Any]) -> bool:
    with _mpi_lock:
        return MPI.Request.Testall(requests)


def _pieces(buffers: list[np.ndarray]) -> list[np.ndarray]:
    return [buffer[start : start + PIECE_BYTES] for buffer in buffers for start in range(0, len(buffer), PIECE_BYTES)]
