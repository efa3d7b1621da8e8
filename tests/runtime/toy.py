"""The real step loop around a toy model, whose KV cell is a hash of its whole prefix.

A wrong block table, a stale or missing cell, or a false cache hit changes a draw or fails an assertion.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tmcy.backend.layouts import BLOCK_TOKENS, PADDING, PREFILL_TILE, Outcome, SplitPolicy, StepPlan
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.batch_table import BatchTable
from tmcy.runtime.block_pool import BlockPool
from tmcy.runtime.driver import Driver
from tmcy.runtime.phase import Phase
from tmcy.runtime.planner import Planner
from tmcy.runtime.prefix_index import PrefixIndex
from tmcy.runtime.progress import Progress
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.scheduler import Scheduler
from tmcy.runtime.signal_queue import SignalQueue
from tmcy.runtime.step_loop import StepLoop

SPLIT = SplitPolicy(items=7, min_blocks=2)
POISON = 999
"""A sequence that has this token fails."""


def absorb(state: int, token: int) -> int:
    return (state * 1_000_003 + token + 1) % (2**61 - 1)


def expected(prompt: list[int], count: int, stop: int | None = None) -> list[int]:
    state, drawn = 0, []
    for token in prompt:
        state = absorb(state, token)
    while len(drawn) < count and stop not in drawn:
        drawn.append(state % 97)
        state = absorb(state, drawn[-1])
    return drawn


@dataclass
class Job:
    progress: Progress
    history: list[int]
    count: int
    stop: int | None
    options: dict[str, Any]


class Toy(Driver):
    """The driver and the host of one loop. Work runs as it is queued."""

    def __init__(
        self,
        *,
        blocks: int = 64,
        slots: int = 8,
        budget: int = 256,
        phases: int = 2,
        digest_bits: int = 64,
        graph_tokens: int = 512,
    ) -> None:
        self.queue, self.signals, self.table = RequestQueue(10_000), SignalQueue(), BatchTable(slots)
        self.scheduler = Scheduler(self.table, BlockPool(blocks, PrefixIndex(blocks, digest_bits)), budget)
        planner = Planner(
            self.table, budget + slots, blocks * BLOCK_TOKENS, SPLIT.items, SPLIT.min_blocks, graph_tokens
        )
        self.budget, self.slots = budget, slots
        self.cells = np.full((blocks, BLOCK_TOKENS), -1, np.int64)
        self.plans = np.zeros((phases, planner.capacity), np.int32)
        self.draws = np.zeros((phases, slots, 2), np.int32)
        self.jobs: list[Job] = []
        self.seated: dict[int, Job] = {}
        self.graphs: list[Callable[[], None]] = []
        self.shapes: list[tuple[int, ...]] = []
        self.on_wait: Callable[[], None] = lambda: None
        self.loop = StepLoop(self.queue, self.signals, self.scheduler, planner, [*map(self._phase, range(phases))])

    def submit(self, prompt: list[int], count: int, stop: int | None = None, **options: Any) -> Progress:
        self.jobs.append(Job(Progress(len(self.jobs)), list(prompt), count, stop, options))
        assert self.queue.push(len(self.jobs) - 1, 0)
        return self.jobs[-1].progress

    def run(self) -> dict[str, int]:
        assert self.loop.run(self, until_idle=True)
        return self.figures()

    def figures(self) -> dict[str, int]:
        figures = self.scheduler.board.read()
        assert figures["active_blocks"] + figures["cached_blocks"] + figures["free_blocks"] == len(self.cells)
        assert figures["slotted_seqs"] + figures["free_slots"] == self.slots
        return figures

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def record(self, event: int, stream: int) -> None:
        pass

    def wait(self, stream: int, event: int) -> None:
        pass

    def synchronize(self, event: int) -> None:
        self.figures()
        self.on_wait()

    def replay(self, graph: int, stream: int) -> None:
        self.graphs[graph]()

    def admit(self, phase: int) -> None:
        for job in (self.jobs[ticket] for ticket in self.queue.take(self.table.vacancies, 0)):
            keys = np.array(job.history, np.int32)
            self.seated[self.table.add(job.progress, keys, max_length=len(keys) + job.count, **job.options)] = job

    def capture(self, phase: int, launch: tuple) -> int:
        self.graphs.append(partial(self.launch, phase, launch, []))
        return len(self.graphs) - 1

    def launch(self, phase: int, launch: tuple, chunks: list) -> None:
        self.shapes.append(launch[:4])
        plan = StepPlan(
            *(view.tolist() if view.ndim > 1 else view for view in Planner.views(self.plans[phase], *launch[:4]))
        )
        tiles, decodes = self._check_work(plan)
        states = {}
        # Prefills write in order of position, then decodes: the youngest first, as none may rely on another.
        for token, position, table, count in sorted(tiles, key=lambda tile: tile[0]) + sorted(decodes, reverse=True):
            slot = plan.tokens[token][0]
            history, blocks = self.seated[slot].history, plan.blocks[table:]
            state = 0
            for earlier in range(position):
                state = absorb(state, history[earlier])
                assert self.cells[blocks[earlier // BLOCK_TOKENS], earlier % BLOCK_TOKENS] == state
            for offset, at in enumerate(range(position, position + count)):
                assert plan.tokens[token + offset][:2] == [slot, at]
                state = states[token + offset] = absorb(state, history[at])
                self.cells[blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS] = state
        assert sorted(states) == [index for index, token in enumerate(plan.tokens) if token[0] != PADDING]
        for row, (token, slot, length, _) in enumerate(plan.samples):
            if slot != PADDING:
                job, draw = self.seated[slot], states[token] % 97
                assert length == len(job.history) == plan.tokens[token][1] + 1
                outcome = Outcome.STOP if draw == job.stop else Outcome.CONTINUE
                self.draws[phase, row] = draw, Outcome.NOT_FINITE if POISON in job.history else outcome
                job.history.append(draw)

    def _check_work(self, plan: StepPlan) -> tuple[list, list]:
        tiles = [tile for tile in plan.prefill_work if tile[3]]
        assert tiles == plan.prefill_work[: len(tiles)] and all(tile[3] <= PREFILL_TILE for tile in tiles)
        assert tiles == sorted(tiles, key=lambda tile: -tile[1] - tile[3])
        assert sum(tile[3] for tile in tiles) <= self.budget
        firsts = [item for item in plan.decode_work if item[4] and item[3] == 0]
        items = [[*first[:3], split, first[4], 1] for first in firsts for split in range(first[4])]
        assert items == [item for item in plan.decode_work if item[4]] and len(items) <= len(firsts) + SPLIT.items
        sizes = [first[1] // BLOCK_TOKENS + 1 for first in firsts]
        splits = [max(1, min(n * SPLIT.items // sum(sizes), -(-n // SPLIT.min_blocks))) for n in sizes]
        assert splits == [first[4] for first in firsts]
        shares = [-(-n // parts) for n, parts in zip(sizes, splits, strict=True)]
        assert shares == sorted(shares, reverse=True)
        return tiles, [[*first[:3], 1] for first in firsts]

    def _phase(self, index: int) -> Phase:
        handles = [SimpleNamespace(ptr=0)] * 3
        return Phase(
            index,
            self,
            BatchCopy(self),
            streams=handles,
            events=handles,
            plan=(np.zeros_like(self.plans[index]), self.plans[index].ctypes.data),
            draws=(np.zeros(2 * self.slots, np.int32), self.draws[index].ctypes.data),
            logprobs=(np.zeros(2, np.int32), 0),
        )
