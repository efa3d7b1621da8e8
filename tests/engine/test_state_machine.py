"""Any order of submit, cancel, end, sleep, wake and update, against a model of what each should do."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.engine.rig import DEADLINE, assert_idle, has_task, metrics, spied, until
from tests.support.oracle import Checkpoint, random_ids
from tmcy import GenerationConfig, RequestOutput, SessionParam, Status


@dataclass
class Sent:
    output: RequestOutput
    ids: list[int]
    session: int | None
    calls: list[int]
    cancelled: bool = False


@dataclass
class Model:
    awake: set[str] = field(default_factory=lambda: {"weights", "kv_cache"})
    histories: dict[int, list[int]] = field(default_factory=dict)
    turns: dict[int, Sent] = field(default_factory=dict)


class Engine(RuleBasedStateMachine):
    """The loop stands still between rules and reads only the steps that `advance` allows, so runs repeat."""

    def __init__(self, versions: list[Checkpoint], device: str, prefix_caching: bool, seen: set[str]) -> None:
        super().__init__()
        self.checkpoints, self.device, self.seen = versions, device, seen
        self.stack = ExitStack()
        small = {"max_batch_size": 3, "cache_max_entry_count": 4, "max_prefill_token_num": 48}
        self.engine, self.spy = self.stack.enter_context(
            spied(versions[0], device, enable_prefix_caching=prefix_caching, **small)
        )
        self.stack.enter_context(self.spy.stopped())
        self.versions = {0: versions[0]}
        self.model, self.sent = Model(), []

    @rule(length=st.sampled_from([1, 62, 63, 126]), kind=st.integers(0, 1), session=st.sampled_from([None, None, 1, 2]))
    def submit(self, length: int, kind: int, session: int | None) -> None:
        ids, calls, history = random_ids(length, kind), [], self.model.histories.get(session)
        param = session and SessionParam(session, start=history is None, end=False)
        output = self.engine.create_request().forward(
            ids, GenerationConfig(max_new_tokens=6), session=param, callback=lambda: calls.append(1)
        )
        self.sent.append(sent := Sent(output, (history or []) + ids, session, calls))
        if len(self.model.awake) < 2:
            assert output.status == Status.INACTIVE
        elif session in self.model.turns:
            assert output.status == Status.CONFLICT
        elif len(sent.ids) >= 256:
            assert output.status == Status.TOO_LONG
        elif session:
            self.model.turns[session] = sent
        self.settle()

    @precondition(lambda self: self.running())
    @rule(steps=st.integers(1, 4))
    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if self.running():
                self.spy.allow()
                self.settle()

    @precondition(lambda self: self.sent)
    @rule(back=st.integers(0, 3))
    def cancel(self, back: int) -> None:
        sent = self.sent[-1 - back % len(self.sent)]
        sent.cancelled = True
        sent.output.cancel()
        self.settle()

    @rule(session=st.integers(1, 2))
    def end(self, session: int) -> None:
        if session in self.model.turns:
            assert self.engine.create_request().end(session) == Status.CONFLICT
        else:
            expected = Status.INVALID if self.model.histories.pop(session, None) is None else Status.OK
            assert self.call(self.engine.create_request().end, session) == expected

    @precondition(lambda self: len(self.sent) > 2)
    @rule(level=st.integers(1, 2))
    def sleep(self, level: int) -> None:
        for sent in self.running():
            sent.cancelled = True
        self.call(self.engine.sleep, 0, level)
        self.model.awake.clear()
        assert not self.running() and metrics(self.engine).free_blocks == 4

    @precondition(lambda self: len(self.model.awake) < 2)
    @rule(tags=st.sampled_from([{"weights"}, {"kv_cache"}, {"weights", "kv_cache"}]))
    def wake(self, tags: set[str]) -> None:
        self.engine.wake_up(0, tags)
        self.model.awake |= tags

    @precondition(lambda self: self.sent and "weights" in self.model.awake)
    @rule(which=st.integers(0, 1))
    def update(self, which: int) -> None:
        self.call(self.engine.update_weights, self.checkpoints[which].tensors)
        self.versions[self.engine.weight_version] = self.checkpoints[which]

    @invariant()
    def nothing_is_lost(self) -> None:
        snapshot = metrics(self.engine)
        assert snapshot.total_seqs - snapshot.idle_sessions == len(self.running())
        assert snapshot.idle_sessions == len(self.model.histories.keys() - self.model.turns.keys())
        assert self.engine.is_sleeping == (len(self.model.awake) < 2)
        if not self.running():
            assert_idle(self.engine)

    def teardown(self) -> None:
        with self.stack:
            self.spy.release()
            assert all(sent.output.wait(DEADLINE) for sent in self.sent)
            assert_idle(self.engine)
            self.seen.update(["preemption"] * metrics(self.engine).preemptions)
        for sent in self.sent:
            output = sent.output
            self.seen.add(output.status.name)
            assert sent.calls == [1] and output.status != Status.FAIL
            assert sent.cancelled or output.status != Status.CANCEL
            assert output.status != Status.FINISH or len(output.token_ids) == min(6, 256 - len(sent.ids))
            if output.token_ids:
                self.versions[output.weight_version].assert_greedy(sent.ids, output.token_ids, self.device)

    def running(self) -> list[Sent]:
        return [sent for sent in self.sent if not sent.output.done]

    def settle(self) -> None:
        """Wait until the loop stands still again, and move ended turns into the model's histories."""
        until(lambda: self.spy.is_waiting or not self.running())
        for session, sent in list(self.model.turns.items()):
            if sent.output.done:
                del self.model.turns[session]
                if sent.output.metrics.scheduled_time:
                    self.model.histories[session] = sent.ids + sent.output.token_ids

    def call(self, method: Callable, *arguments: object) -> object:
        """Make a call that may wait for the loop, which takes just the steps that the call needs."""
        results = []
        caller = threading.Thread(target=lambda: results.append(method(*arguments)))
        caller.start()
        while caller.is_alive():
            if self.spy.is_waiting and has_task(self.engine):
                self.spy.allow()
            caller.join(0.001)
        self.settle()
        return results[0]


def test_blocks_slots_and_requests_are_conserved(tiny, make_checkpoint, device):
    seen: set[str] = set()
    options = settings(max_examples=12 if device == "cpu" else 5, stateful_step_count=40)
    for prefix_caching in (True, False):
        machine = partial(Engine, [tiny, make_checkpoint(seed=1)], device, prefix_caching, seen)
        run_state_machine_as_test(machine, settings=options)
    assert seen >= {"FINISH", "CANCEL", "INACTIVE"} | ({"CONFLICT", "preemption"} if device == "cpu" else set())
