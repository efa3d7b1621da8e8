"""A step that fails."""

from __future__ import annotations

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.rig import DEADLINE, executor, has_task, spied, together, until
from tests.support.serving import generate, submit
from tmcy import GenerationConfig, Status
from tmcy.text.grammar import GrammarCompiler


def fail_at(step: int):
    steps = itertools.count(1)

    def on_wait() -> None:
        if next(steps) == step:
            raise OSError("the card fell off the bus")

    return on_wait


def test_a_failure_in_step_ten_reaches_every_kind_of_waiter_with_its_cause(watched):
    engine, spy = watched
    spy.on_wait, called = fail_at(10), threading.Event()

    async def awaited(output):
        return await output

    with ThreadPoolExecutor() as pool:
        with together(engine):
            outputs = [submit(engine, [1, 2], 100) for _ in range(40)]  # eight of them never get a slot
            outputs.append(engine.create_request().forward([1], GenerationConfig(), callback=called.set))
            waiters = [
                pool.submit(outputs[0].wait),
                pool.submit(list, outputs[1]),
                pool.submit(asyncio.run, awaited(outputs[2])),
                pool.submit(outputs[39].wait),
            ]
        results = [waiter.result(DEADLINE) for waiter in waiters]
    assert results == [Status.FAIL, outputs[1].token_ids, Status.FAIL, Status.FAIL] and called.wait(DEADLINE)
    assert len(outputs[1].token_ids) == 9
    for output in [*outputs, submit(engine, [1])]:
        assert output.wait(DEADLINE) == Status.FAIL and "OSError: the card fell off the bus" in output.error
    assert isinstance(engine.failure, OSError)
    for call in (lambda: engine.wake_up(0), lambda: engine.update_weights({})):
        with pytest.raises(RuntimeError, match="fell off the bus"):
            call()
    engine.close()
    assert not any(engine.memory_usage().values())


def test_a_failure_while_an_update_waits_reaches_the_updater(watched, tiny):
    engine, spy = watched
    spy.on_wait = fail_at(5)
    with ThreadPoolExecutor() as pool:
        with spy.stopped():
            output = submit(engine, [1, 2], 100)
            spy.step(1)
            update = pool.submit(engine.update_weights, tiny.tensors)
            until(lambda: has_task(engine))
        with pytest.raises(RuntimeError, match="fell off the bus"):
            update.result(DEADLINE)
    assert output.wait(DEADLINE) == Status.FAIL


def test_a_failure_while_capturing_is_reported_and_a_new_engine_works(tiny, device, monkeypatch):
    with spied(tiny, device) as (engine, _):
        monkeypatch.setattr(executor(engine).model.transformer, "forward", lambda *_, **__: 1 / 0)
        output = submit(engine, [1, 2])
        assert output.wait(DEADLINE) == Status.FAIL and "ZeroDivisionError" in output.error
    with spied(tiny, device) as (engine, _):
        tiny.assert_greedy([1, 2], generate(engine, [1, 2]).token_ids, device)


@pytest.mark.parametrize("async_", [0, 1])
def test_a_grammar_that_fails_midway_ends_its_own_request_alone(tiny_chat, device, monkeypatch, async_):
    fill, calls = GrammarCompiler.advance_and_fill, itertools.count(1)
    monkeypatch.setattr(
        GrammarCompiler,
        "fill_masks",
        lambda *a: (fill(*a[:5]) or ({0: "too complex"} if next(calls) == 4 else {}), set()),
    )
    with spied(tiny_chat, device, async_=async_) as (engine, _):
        guided = submit(engine, [5], 20, response_format={"type": "regex", "regex": "[a-z]{200}"})
        free = generate(engine, [5], 20, ignore_eos=True)
        assert guided.wait(DEADLINE) == Status.FAIL and "too complex" in guided.error
        assert (len(guided.token_ids), len(free.token_ids), engine.failure) == (3, 20, None)


def test_no_room_for_a_requests_outputs_fails_that_request_alone(engine, monkeypatch):
    def full(shape, dtype):
        raise MemoryError("4 GiB are needed")

    monkeypatch.setattr(engine.device, "empty", full)
    output = submit(engine, [1, 2], output_logits="all")
    assert output.status == Status.OUT_OF_MEMORY and "4 GiB" in output.error and output.tensors == {}
    assert len(generate(engine, [1, 2], 2).token_ids) == 2
