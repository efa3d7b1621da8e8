"""The real step loop around a toy model, whose cache cell is a hash of its whole prefix.

A wrong block table, a stale or missing cell, a wrong position or a false cache hit changes a token or fails
an assertion.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tmcy.backend.layouts import BLOCK_TOKENS, PADDING, PREFILL_TILE, Outcome, Row, SharingPolicy, SplitPolicy
from tmcy.core.request import CacheSalt, OutputRanges, RequestSpec
from tmcy.core.sampling_params import PackedSamplingParams
from tmcy.runtime.batch import PersistentBatch
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.cache.groups import CacheGroup, RecurrentGroup, WindowGroup
from tmcy.runtime.cache.manager import CacheManager
from tmcy.runtime.draft_policy import DraftPolicy
from tmcy.runtime.driver import Driver
from tmcy.runtime.phase import Phase, TransferSize
from tmcy.runtime.planner import Planner
from tmcy.runtime.progress import Progress
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.scheduler import Scheduler
from tmcy.runtime.shared_prefixes import SharedPrefixFinder
from tmcy.runtime.signal_queue import SignalQueue
from tmcy.runtime.step_loop import Stage, StepLoop

SPLIT = SplitPolicy(items=7, min_blocks=2, sharing=SharingPolicy(tile_tokens=8, wave=3, min_saved_blocks=2))
POISON = 999
"""A sequence that has this token fails."""

FULL, RECURRENT = 0, -1
"""Kinds of cache group. Any other number is a window."""

MAX_LENGTH = 4096


def absorb(state: int, token: int) -> int:
    return (state * 1_000_003 + token + 1) % (2**61 - 1)


def expected(prompt: list[int], count: int, stop: int | None = None) -> list[int]:
    state, sampled = 0, []
    for token in prompt:
        state = absorb(state, token)
    while len(sampled) < count and stop not in sampled:
        sampled.append(state % 97)
        state = absorb(state, sampled[-1])
    return sampled


def mirror(*shape: int) -> SimpleNamespace:
    host, device = np.zeros(shape, np.int32), np.full(shape, -7, np.int32)
    return SimpleNamespace(host=host, device=device, host_address=host.ctypes.data, device_address=device.ctypes.data)


@dataclass
class ToyRequest:
    """`history` and `drafts` are the device's."""

    progress: Progress
    spec: RequestSpec
    history: list[int]
    stop: int | None
    drafts: Sequence[int] = ()


class Toy(Driver):
    """The driver and the host of one loop. Work runs as it is queued.

    Attributes:
        is_right: whether the draft for a position is the token that will be sampled there.
        is_late: whether a guided row's mask is late.
        steps: the rows of each.
        shared_work: the (members, first block, end block) of each step's items.
    """

    def __init__(
        self,
        *,
        blocks: int = 64,
        slots: int = 8,
        budget: int = 256,
        phases: int = 2,
        hash_bits: int = 30,
        graph_tokens: int = 512,
        groups: Sequence[int] = (FULL,),
        drafts: int = 0,
        adaptive: bool = False,
        max_graphs: int = 8,
        short_step: int = 128,
    ) -> None:
        self.budget, self.slots, self.groups, self.drafts = budget, slots, groups, drafts
        samples = slots * (1 + drafts)
        self.sampled = [mirror(samples, 2) for _ in range(phases)]
        self.queue, self.signals = RequestQueue(10_000), SignalQueue()
        self.batch = PersistentBatch(slots, map(self._phase, range(phases)))
        kinds = {FULL: CacheGroup, RECURRENT: RecurrentGroup}
        self.cache = CacheManager([kinds.get(g, partial(WindowGroup, g))() for g in groups], blocks, hash_bits)
        seconds = {
            "verify_seconds": [1 + tokens / 100 for tokens in range(samples + 1)],
            "draft_seconds": [[0.05 * count] * (slots + 1) for count in range(drafts + 1)],
        }
        policy = DraftPolicy(drafts, lookahead=drafts, adaptive=adaptive, **seconds)
        self.scheduler = Scheduler(self.batch, self.cache, policy, prefill_budget=budget, short_step=short_step)
        self.window = max(groups) if FULL not in groups and max(groups) > 0 else 0
        self.planner = Planner(
            self.batch,
            SharedPrefixFinder(groups.index(FULL) if FULL in groups else -1, *SPLIT.sharing),
            groups=len(groups),
            recurrent=[number for number, kind in enumerate(groups) if kind == RECURRENT],
            window=self.window,
            max_tokens=budget + samples,
            max_samples=samples,
            max_length=MAX_LENGTH,
            split_items=SPLIT.items,
            split_min_blocks=SPLIT.min_blocks,
            max_graph_tokens=graph_tokens,
        )
        self.planner.bind(mirror(self.planner.nbytes // 4) for _ in range(phases))
        self.cells = np.full((blocks, BLOCK_TOKENS), -1, np.int64)
        self.requests: list[ToyRequest] = []
        self.in_slot: dict[int, ToyRequest] = {}
        self.graphs: list[Callable[[], None] | None] = []
        self.shapes: list[tuple[int, ...]] = []
        self.steps: list[list[Row]] = []
        self.shared_work: list[list[tuple[int, int, int]]] = []
        self.on_wait: Callable[[], None] = lambda: None
        self.is_right: Callable[[int], bool] = lambda position: True
        self.is_late: Callable[[], bool] = lambda: False
        self._late: list[int] = []
        self._states: dict[int, int] = {}  # by token of the step
        self._journals: list[tuple[Row, np.ndarray, list[int], int]] = []  # recurrent writes that wait for the samples
        self.loop = StepLoop(self.queue, self.signals, self.scheduler, self.planner, max_graphs=max_graphs)

    def submit(
        self,
        prompt: list[int],
        count: int,
        stop: int | None = None,
        *,
        guided: bool = False,
        priority: int = 0,
        outputs: tuple[int, int] | None = None,
        **salt: Any,
    ) -> Progress:
        ticket, ids = len(self.requests), np.array(prompt, np.int32)
        sampling = PackedSamplingParams(b"", b"", b"", len(ids) + count, 0, guided, guided)
        spec = RequestSpec(ticket, ids, ids, sampling, CacheSalt(**salt), priority, (), OutputRanges(outputs))
        self.requests.append(ToyRequest(Progress(ticket), spec, list(prompt), stop))
        assert self.queue.push(ticket, 0, priority=priority)
        return self.requests[-1].progress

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
        for request in (self.requests[ticket] for ticket in self.queue.take(self.batch.vacancies, 0)):
            self.in_slot[self.batch.add(request.spec, request.progress)] = request

    def copy_blocks(self, copies: list[dict]) -> None:
        for copy in copies:
            self.cells[copy["target"]] = self.cells[copy["source"]]

    def capture(self, descriptor: dict) -> int:
        self.graphs.append(partial(self.launch, descriptor, []))
        return len(self.graphs) - 1

    def destroy(self, address: int) -> None:
        self.graphs[address] = None

    def constrain(self, phase: int, rows: list, step_rows: int) -> tuple[list[int], list[int]]:
        self._late = [row["slot"] for row in rows if self.is_late()]
        return [], self._late

    def write_outputs(self, phase: int, rows: list) -> None:
        pass

    def release(self, slots: list[int]) -> list[int]:
        return []

    def launch(self, descriptor: dict, rows_with_embeddings: list) -> None:
        shape, stages = descriptor["shape"], descriptor["stages"]
        plan = self.planner.arrays(descriptor["phase"], shape)
        rows = [row for row in map(Row._make, plan["rows"].tolist()) if row.count or row.samples]
        assert sum(row.count for row in rows) == shape["tokens"]
        assert sum(row.samples for row in rows) == shape["samples"]
        rows = [row for row in rows if row.slot != PADDING]
        if stages & Stage.TARGET:
            self.shapes.append(tuple(shape[name] for name in ("tokens", "decode_items", "prefill_items", "samples")))
            self.steps.append(rows)
            self._forward(rows, plan, shape["query_tokens"])
        for row in rows if stages & Stage.VERIFY else ():
            if row.samples:
                self._verify(row, self.sampled[descriptor["phase"]].device[row.sample :], descriptor["drafts"])
        while stages & Stage.VERIFY and self._journals:
            row, blocks, marks, start = self._journals.pop()
            self._write_states(blocks, marks[: max(start + 1, len(self.in_slot[row.slot].history) - 1)], start)
        self._late = []

    def _forward(self, rows: list[Row], plan: dict, query_tokens: int) -> None:
        tables = self._check_work(rows, plan, query_tokens)
        state_tables = self._check_recurrent_work(rows, plan) if RECURRENT in self.groups else {}
        shared = self._check_shared_work(rows, plan, query_tokens)
        prefills = [row for row in rows if not row.items]
        # Prefills write in order, then decodes: the last first, as none may rely on another.
        before = self.cells.copy()
        for row in prefills + [row for row in reversed(rows) if row.items]:
            request = self.in_slot[row.slot]
            start = len(request.history) - 1 if row.follows else row.position
            assert start <= row.position
            inputs = [*request.history, *request.drafts][: start + row.count]
            assert len(inputs) == start + row.count
            assert not row.samples or start + row.count - row.samples + 1 == len(request.history)
            states = [0]
            for token in inputs:
                states.append(absorb(states[-1], token))
            self._states.update(enumerate(states[start + 1 :], row.token))
            for number, (kind, table) in enumerate(zip(self.groups, plan["block_tables"], strict=True)):
                marks = [absorb(state, number) for state in states[1:]]
                if kind == RECURRENT:
                    first = max(0, start - 1) // BLOCK_TOKENS
                    blocks = np.concatenate([np.full(first, -1), table[state_tables[row.token] + first :]])
                    assert start == 0 or before[blocks[first], 0] == marks[start - 1]
                    if row.samples > 1:
                        self._journals.append((row, blocks, marks, start))
                    else:
                        self._write_states(blocks, marks, start)
                else:
                    if kind == FULL and (entries := shared.get(row.token)):
                        assert len(entries) * BLOCK_TOKENS <= start
                        assert self.cells[table[entries]].ravel().tolist() == marks[: len(entries) * BLOCK_TOKENS]
                    self._use_cache(kind, table[tables[row.token] :], marks, start)

    def _write_states(self, blocks: np.ndarray, marks: list[int], start: int) -> None:
        assert blocks[(len(marks) - 1) // BLOCK_TOKENS] >= 0
        for at in range(start, len(marks)):
            if blocks[at // BLOCK_TOKENS] >= 0:
                self.cells[blocks[at // BLOCK_TOKENS]] = marks[at]

    def _use_cache(self, kind: int, blocks: np.ndarray, marks: list[int], start: int) -> None:
        """Check the cells that positions from `start` on read, and write theirs."""
        assert (blocks[: len(marks) // BLOCK_TOKENS] >= 0).all()
        seen, new = np.arange(max(0, start - kind + 1) if kind else 0, start), np.arange(start, len(marks))
        assert (
            self.cells[blocks[seen // BLOCK_TOKENS], seen % BLOCK_TOKENS].tolist() == marks[start - len(seen) : start]
        )
        self.cells[blocks[new // BLOCK_TOKENS], new % BLOCK_TOKENS] = marks[start:]

    def _verify(self, row: Row, sampled: np.ndarray, drafts: int) -> None:
        request = self.in_slot[row.slot]
        sampled[: row.samples] = 0, Outcome.DISCARDED
        if row.slot in self._late or POISON in request.history:
            sampled[0] = 0, Outcome.NOTHING_ALLOWED if row.slot in self._late else Outcome.NOT_FINITE
        else:
            for index in range(row.samples):
                token = self._states[row.token + row.count - row.samples + index] % 97
                sampled[index] = token, Outcome.STOP if token == request.stop else Outcome.CONTINUE
                request.history.append(token)
                if token == request.stop or index + 1 == row.samples or token != request.drafts[index]:
                    break
        truth = enumerate(expected(request.history, drafts), len(request.history))
        request.drafts = [token if self.is_right(position) else token + 1 for position, token in truth]

    def _check_work(self, rows: list[Row], plan: dict, query_tokens: int) -> dict[int, int]:
        """Returns where each row's block table starts, by its first token."""
        prefill_work, decode_work = plan["prefill_work"].tolist(), plan["decode_work"].tolist()
        tiles = [tile for tile in prefill_work if tile[3]]
        assert tiles == prefill_work[: len(tiles)] == sorted(tiles, key=lambda tile: -tile[1] - tile[3])
        assert sum(tile[3] for tile in tiles) <= self.budget
        firsts = [item for item in decode_work if item[4] and item[3] == 0]
        items = [[*first[:3], split, *first[4:]] for first in firsts for split in range(first[4])]
        assert items == [item for item in decode_work if item[4]] and len(items) <= len(firsts) + SPLIT.items
        most = -(-self.window // BLOCK_TOKENS) + 1 if self.window else MAX_LENGTH
        shared = [plan["shared"][2][decode_work.index(first), 0] if plan["shared"] else 0 for first in firsts]
        sizes = [min(most, -(-(f[1] + f[5]) // BLOCK_TOKENS) - n) for f, n in zip(firsts, shared, strict=True)]
        splits = [max(1, min(n * SPLIT.items // sum(sizes), -(-n // SPLIT.min_blocks))) for n in sizes]
        assert splits == [first[4] for first in firsts]
        shares = [-(-n // parts) for n, parts in zip(sizes, splits, strict=True)]
        assert shares == sorted(shares, reverse=True)

        tables = {work[0]: work[2] for work in tiles + firsts}
        wanted = []
        for row in rows:
            table = tables[row.token]
            assert table == row.table
            if row.items:
                assert decode_work[row.first_item] == [row.token, row.position, table, 0, row.items, row.count]
                assert row.count <= query_tokens
                continue
            assert not row.follows
            for at in range(0, row.count, PREFILL_TILE):
                wanted.append([row.token + at, row.position + at, table, min(PREFILL_TILE, row.count - at)])
        assert sorted(tiles) == wanted
        return tables

    def _check_shared_work(self, rows: list[Row], plan: dict, query_tokens: int) -> dict[int, list[int]]:
        """Returns the entries of the block tables that the shared work reads for each row, by its first token."""
        work, members, prefixes = [array.tolist() for array in plan["shared"]] or ([], [], [])
        items = [item for item in work if item[1]]
        assert items == work[: len(items)] == sorted(items, key=lambda item: item[3] - item[4])
        assert all(item[1] * query_tokens <= SPLIT.sharing.tile_tokens for item in items)
        self.shared_work.append([(item[1], item[3], item[4]) for item in items])
        entries, records = {}, []
        for row in (row for row in rows if row.items and work):
            blocks, first_record, shares = prefixes[row.first_item]
            assert prefixes[row.first_item : row.first_item + row.items] == [prefixes[row.first_item]] * row.items
            own = sorted((i for i in items if row.first_item in members[i[0] : i[0] + i[1]]), key=lambda i: i[5])
            assert [item[5] for item in own] == list(range(shares))
            assert [block for item in own for block in range(item[3], item[4])] == list(range(blocks))
            entries[row.token] = [item[2] + block for item in own for block in range(item[3], item[4])]
            records += range(first_record, first_record + shares * row.count)
        assert len(set(records)) == len(records) and max(records, default=0) < SPLIT.sharing.records(self.slots)
        return entries

    def _check_recurrent_work(self, rows: list[Row], plan: dict) -> dict[int, int]:
        """Returns each row's offset in the recurrent groups' tables, by its first token."""
        work, chunks = plan["recurrent_work"].tolist(), 0
        tables = {token: table for token, _, table, count, *_ in work if count}
        for item, row in zip(work[: len(rows)], sorted(rows, key=lambda row: row.items > 0), strict=True):
            sample = row.sample if row.items else -1
            assert item == [row.token, row.position, tables[row.token], row.count, chunks, sample]
            chunks += 0 if row.items else len({at // BLOCK_TOKENS for at in range(row.position, row.end)})
        assert all(item[3:] == [0, chunks, 0] for item in work[len(rows) :])
        return tables

    def _phase(self, index: int) -> Phase:
        events = [SimpleNamespace(ptr=0)] * 3
        phase = Phase(index, self, BatchCopy(self), events=events, sampled=self.sampled[index], logprobs=mirror(1, 2))
        phase.declare_download(self.sampled[index], TransferSize.PER_SAMPLE)
        return phase
