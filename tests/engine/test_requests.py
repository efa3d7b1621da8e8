"""One request, as its caller sees it: waiting, streaming, callbacks and cancellation."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from contextlib import contextmanager

import pytest

from tests.engine.rig import DEADLINE, assert_idle, metrics, spied, together, until
from tests.support.oracle import random_ids
from tests.support.serving import SMALL, finished, generate, open_engine, submit
from tmcy import GenerationConfig, Status, TurboMind

PROMPT = random_ids(10)


def forward(engine, count, **arguments):
    return engine.create_request().forward(PROMPT, GenerationConfig(max_new_tokens=count), **arguments)


def test_forward_returns_at_once_and_results_grow_step_by_step(watched):
    engine, spy = watched
    with spy.stopped():
        output = submit(engine, PROMPT, 6, logprobs=1)
        assert (output.wait(0.01), output.token_ids, output.finish_reason) == (Status.OK, [], None)
        assert output.state.consume() is None
        spy.step(1)
        spy.step(2)
        assert len(output.token_ids) == len(output.logprobs) == 3
        assert (output.tokens(2), output.logprobs_from(2)) == (output.token_ids[2:], output.logprobs[2:])
        assert [output.state.consume(), output.state.consume()] == [(Status.OK, 13), None]
    assert (output.wait(math.inf), output.finish_reason, output.error) == (Status.FINISH, "length", None)
    assert [output.state.consume(), output.state.consume()] == [(Status.FINISH, 16), None]
    times = output.metrics
    assert 0 < times.enqueue_time <= times.scheduled_time <= times.first_token_time < times.finish_time


def test_iteration_gives_each_token_as_it_arrives(watched, tiny, device):
    engine, spy = watched
    with spy.stopped():
        output = submit(engine, PROMPT, 9)
        tokens, seen = iter(output), []
        for _ in range(3):
            spy.step()
            seen.append(next(tokens))
    tiny.assert_greedy(PROMPT, seen + list(tokens), device)
    assert list(output) == output.token_ids and len(output.token_ids) == 9


def test_coroutines_await_and_iterate(engine):
    async def collect(output):
        return [token async for token in output]

    async def main():
        with together(engine):
            outputs = [submit(engine, PROMPT, count) for count in (5, 20, 20)]
            tasks = [asyncio.ensure_future(each) for each in (outputs[0], collect(outputs[1]), collect(outputs[2]))]
            await asyncio.sleep(0)
        assert await asyncio.gather(*tasks) == [Status.FINISH, outputs[1].token_ids, outputs[2].token_ids]
        assert len(outputs[2].token_ids) == 20
        assert await submit(engine, []) == Status.INVALID

    asyncio.run(main())


def test_a_streaming_callback_hears_each_state_once_inside_its_context(tiny, device):
    inside, states, ended = threading.local(), [], threading.Event()

    @contextmanager
    def context():
        inside.now = True
        yield
        inside.now = False

    def callback():
        states.append((*output.state.consume(), inside.now, threading.current_thread().name))
        if states[-1][0]:
            ended.set()

    with TurboMind.from_pretrained(tiny.path, SMALL | {"device": device}, context) as engine:
        with together(engine):
            output = forward(engine, 30, stream_output=True, callback=callback)
        assert ended.wait(DEADLINE)
    statuses, lengths, contexts, threads = zip(*states, strict=True)
    assert statuses == (Status.OK,) * (len(states) - 1) + (Status.FINISH,)
    assert list(lengths) == sorted(lengths) and lengths[-1] == 40 and len(set(states)) == len(states)
    assert all(contexts) and set(threads) == {"tmcy-callbacks"}


def test_only_a_streaming_request_calls_back_before_its_end(watched):
    engine, spy = watched
    streamed, plain, refused = [], [], []
    with spy.stopped():
        with together(engine):
            forward(engine, 5, stream_output=True, callback=lambda: streamed.append(1))
            output = forward(engine, 5, callback=lambda: plain.append(1))
        engine.create_request().forward([], callback=lambda: refused.append(1))
        for count in (1, 2):
            spy.step()
            until(lambda count=count: len(streamed) == count)
        assert plain == []
    finished(output)
    engine.close()
    assert plain == refused == [1]


def test_a_callback_that_hangs_or_raises_harms_no_other_request(engine, caplog):
    entered, freed, calls, heard = threading.Event(), threading.Event(), [], threading.Event()

    def hang():
        calls.append(1)
        entered.set()
        freed.wait(DEADLINE)

    with caplog.at_level(logging.ERROR):
        slow = forward(engine, 20, stream_output=True, callback=hang)
        assert entered.wait(DEADLINE)
        finished(forward(engine, 2, callback=lambda: 1 / 0))
        other = finished(forward(engine, 20, callback=heard.set))
        assert heard.wait(DEADLINE) and finished(slow).token_ids[:1] == other.token_ids[:1]
        assert calls == [1]  # its own callbacks never overlap
        freed.set()
        until(lambda: "ZeroDivisionError" in caplog.text)


def test_cancelling_a_queued_request_ends_it_at_once_with_nothing(engine):
    request = engine.create_request()
    with together(engine):
        output = request.forward(PROMPT)
        assert metrics(engine).waiting_seqs == 1
        request.cancel()
        assert (output.state.consume(), output.finish_reason, output.error) == ((Status.CANCEL, 0), "abort", None)
    assert_idle(engine)
    done = finished(request.forward(PROMPT, GenerationConfig(max_new_tokens=2)))
    request.cancel()
    assert done.status == Status.FINISH


def test_cancelling_a_running_request_keeps_its_tokens_and_drops_those_in_flight(watched, tiny, device):
    engine, spy = watched
    with spy.stopped():
        output = submit(engine, PROMPT, 100, logprobs=2, output_logits="generation")
        spy.step(3)
        output.cancel()
    assert (output.wait(), output.state.consume().seq_len) == (Status.CANCEL, 14)  # the awaited step still counts
    assert len(output.logprobs) == len(output.tensors["logits"]) == 4 and metrics(engine).steps == 5
    tiny.assert_greedy(PROMPT, output.token_ids, device)
    assert_idle(engine)


def test_a_thousand_cancellations_at_every_stage_leak_nothing(tiny, device):
    with spied(tiny, device, max_batch_size=16, max_prefill_token_num=16, cache_max_entry_count=24) as (engine, spy):
        stages = set()
        for round_ in range(25):
            with spy.stopped():
                with together(engine):
                    outputs = [submit(engine, random_ids(3 + 30 * (i % 3 == 2), i), 500) for i in range(40)]
                spy.step(1 + round_ % 3)
                for output in outputs:
                    output.cancel()
            assert {output.wait(DEADLINE) for output in outputs} == {Status.CANCEL}
            stages |= {(output.metrics.scheduled_time > 0, len(output.token_ids) > 0) for output in outputs}
            assert_idle(engine)
        assert stages == {(False, False), (True, False), (True, True)}
        tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)
        until(lambda: not engine._node.gateway._live)


def test_dropping_the_iterator_or_cancelling_the_task_cancels_the_request(watched):
    engine, spy = watched

    async def give_up(awaitable):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(awaitable, 0.01)

    async def collect(output):
        return [token async for token in output]

    with spy.stopped():
        with together(engine):
            outputs = [submit(engine, PROMPT, 1000) for _ in range(3)]
        spy.step(2)
        next(iter(outputs[0]))
        asyncio.run(give_up(outputs[1]))
        asyncio.run(give_up(collect(outputs[2])))
    assert [output.wait(DEADLINE) for output in outputs] == [Status.CANCEL] * 3
    assert_idle(engine)


def test_cancel_all_returns_partial_answers_and_the_engine_serves_on(watched):
    engine, spy = watched
    with spy.stopped():
        with together(engine):
            outputs = [submit(engine, [7], 1000) for _ in range(40)]
        spy.step(2)
        engine.cancel_all()
    assert [(output.wait(), len(output.token_ids)) for output in outputs] == [(8, 3)] * 32 + [(8, 0)] * 8
    assert len(generate(engine, [7], 3).token_ids) == 3


def test_a_full_queue_refuses_at_once_and_names_its_bound(tiny, monkeypatch):
    monkeypatch.setattr("tmcy.engine.frontend.gateway.MAX_WAITING", 5)
    with open_engine(tiny, "cpu") as engine:
        with together(engine):
            *accepted, refused = [submit(engine, PROMPT, 1) for _ in range(6)]
            assert refused.status == Status.BUSY and "5 requests" in refused.error
        assert [len(finished(output).token_ids) for output in accepted] == [1] * 5
        assert len(generate(engine, PROMPT, 1).token_ids) == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"input_ids": "hello"}, "list or an array"),
        ({"input_ids": None}, "list or an array"),
        ({"input_ids": [[1, 2]]}, r"input_ids[0]"),
        ({"input_ids": [1, True]}, r"input_ids[1]"),
        ({"input_ids": [1, 2.5]}, r"input_ids[1]"),
        ({"input_ids": [1, 2**70]}, r"input_ids[1]"),
        ({"gen_config": {"max_new_tokens": 3}}, "GenerationConfig"),
        ({"gen_config": GenerationConfig(stop_words=["."])}, "stop_words"),
        ({"gen_config": GenerationConfig(n=2)}, "n=2"),
        ({"session": 7}, "SessionParam"),
    ],
)
def test_a_malformed_request_is_invalid_and_says_why(tiny, arguments, named):
    with open_engine(tiny, "cpu") as engine:
        output = engine.create_request().forward(**{"input_ids": PROMPT} | arguments)
        assert (output.status, output.finish_reason, output.token_ids) == (Status.INVALID, "error", [])
        assert named in output.error and output.state.consume() == (Status.INVALID, 0)


def test_the_config_and_the_ids_may_change_once_submitted(engine, tiny, device):
    config, ids = GenerationConfig(max_new_tokens=3), list(PROMPT)
    with together(engine):
        output = engine.create_request().forward(ids, config)
        config.max_new_tokens, ids[:] = 50, [1]
    assert len(finished(output).token_ids) == 3
    tiny.assert_greedy(PROMPT, output.token_ids, device)
