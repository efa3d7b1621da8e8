"""Conversations: start, continue, rewind and end."""

from __future__ import annotations

import numpy as np
import pytest

from tests.engine.rig import assert_idle, metrics, together
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import array_module, finished, generate, open_engine
from tmcy import GenerationConfig, SessionParam, Status

FIRST, SECOND = random_ids(140, 1), random_ids(20, 2)


def turn(engine, ids, *, id=1, step=-1, start=False, end=False, count=6, arrays=None, **options):
    config, session = GenerationConfig(max_new_tokens=count, **options), SessionParam(id, step, start, end)
    return engine.create_request().forward(ids, config, session=session, **arrays or {})


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_turn_continues_the_history_from_its_cached_blocks(tiny, device, prefix_caching):
    with open_engine(tiny, device, enable_prefix_caching=prefix_caching) as engine:
        history = FIRST + finished(turn(engine, FIRST, start=True)).token_ids
        assert metrics(engine).idle_sessions == metrics(engine).total_seqs == 1
        second = finished(turn(engine, SECOND))
        tiny.assert_greedy(history + SECOND, second.token_ids, device)
        assert (second.metrics.cached_tokens, second.state.consume().seq_len) == (128, 172)


def test_an_idle_session_is_evicted_and_recomputed(tiny, device):
    with open_engine(tiny, device, cache_max_entry_count=4) as engine:
        history = FIRST + finished(turn(engine, FIRST, start=True)).token_ids
        generate(engine, random_ids(240, 3))
        second = finished(turn(engine, SECOND))
        assert second.metrics.cached_tokens == 0
        tiny.assert_greedy(history + SECOND, second.token_ids, device)


@pytest.mark.parametrize(("step", "kept"), [(0, 0), (70, 70), (143, 143), (9999, 146)])
def test_step_rewinds_the_history(engine, tiny, device, step, kept):
    history = FIRST + finished(turn(engine, FIRST, start=True)).token_ids
    second = finished(turn(engine, SECOND, step=step))
    third = finished(turn(engine, [9]))
    tiny.assert_greedy(history[:kept] + SECOND, second.token_ids, device)
    tiny.assert_greedy(history[:kept] + SECOND + second.token_ids + [9], third.token_ids, device)


def test_the_stop_token_is_history_and_the_draw_after_it_is_not(engine, tiny, device):
    stop = generate(engine, FIRST, 1).token_ids
    assert finished(turn(engine, FIRST, start=True, stop_token_ids=stop)).token_ids == stop
    second = finished(turn(engine, SECOND))
    assert second.state.consume().seq_len == 140 + 1 + 20 + 6
    tiny.assert_greedy(FIRST + stop + SECOND, second.token_ids, device)


def test_embeddings_and_device_ids_stay_in_the_history_through_a_rewind_and_sleep(engine, tiny, device):
    xp, rows = array_module(device), tiny.tensors["model.embed_tokens.weight"][100:120]
    arrays = {"input_embeddings": xp.asarray(rows), "input_embedding_ranges": [(5, 25)]}
    history = SECOND + finished(turn(engine, xp.asarray(SECOND), start=True)).token_ids + FIRST
    finished(turn(engine, xp.asarray(FIRST), arrays=arrays))
    engine.sleep(0, 1)
    engine.wake_up(0)
    third = finished(turn(engine, SECOND, step=41, output_last_hidden_state="all"))
    whole = history[:41] + SECOND + third.token_ids[:-1]
    expected = tiny.hidden(whole, {31: rows[:10]})[41:]
    np.testing.assert_allclose(to_numpy(third.tensors["last_hidden_state"]), expected, atol=LOGIT_TOLERANCE[device])


def test_start_replaces_an_idle_session_and_end_forgets_it(engine, tiny, device):
    request = engine.create_request()
    finished(turn(engine, FIRST, start=True))
    tiny.assert_greedy(SECOND, finished(turn(engine, SECOND, start=True)).token_ids, device)
    assert [request.end(1), request.end(1)] == [Status.OK, Status.INVALID]
    unknown = turn(engine, SECOND)
    assert unknown.status == Status.INVALID and "no session 1" in unknown.error
    finished(turn(engine, FIRST, start=True))
    finished(turn(engine, SECOND, end=True))
    assert request.end(1) == Status.INVALID and metrics(engine).total_seqs == 0


def test_a_running_session_refuses_a_second_turn_and_its_end(engine, tiny, device):
    with together(engine):
        first = turn(engine, FIRST, start=True)
        assert turn(engine, SECOND).status == turn(engine, SECOND, start=True).status == Status.CONFLICT
        assert engine.create_request().end(1) == Status.CONFLICT
        other = turn(engine, SECOND, id=2, start=True)
    history = FIRST + finished(first).token_ids
    tiny.assert_greedy(SECOND, finished(other).token_ids, device)
    tiny.assert_greedy(history + SECOND, finished(turn(engine, SECOND)).token_ids, device)


def test_a_turn_that_is_refused_or_never_runs_leaves_the_history_alone(tiny, device):
    with open_engine(tiny, device, session_len=200) as engine:
        history = FIRST + finished(turn(engine, FIRST, start=True)).token_ids
        too_long = turn(engine, FIRST, end=True)
        assert too_long.status == Status.TOO_LONG and "286 tokens (146 from the session)" in too_long.error
        assert turn(engine, SECOND, start=True, stop_token_ids=[512]).status == Status.INVALID
        with together(engine):
            turn(engine, SECOND, step=3).cancel()
        tiny.assert_greedy(history + SECOND, finished(turn(engine, SECOND)).token_ids, device)


def test_a_cancelled_turn_keeps_what_it_generated(watched, tiny, device):
    engine, spy = watched
    with spy.stopped():
        first = turn(engine, FIRST, start=True, count=100)
        spy.step(2)
        first.cancel()
    assert first.wait() == Status.CANCEL
    second = finished(turn(engine, SECOND))
    assert second.state.consume().seq_len == 140 + 3 + 20 + 6
    tiny.assert_greedy(FIRST + first.token_ids + SECOND, second.token_ids, device)


@pytest.mark.parametrize("by_flag", [True, False])
def test_without_prefix_caching_a_sessions_blocks_are_its_own_and_end_with_it(tiny, device, by_flag):
    with open_engine(tiny, device, enable_prefix_caching=False) as engine:
        finished(turn(engine, FIRST, start=True))
        assert generate(engine, FIRST).metrics.cached_tokens == 0 and metrics(engine).cached_blocks == 2
        if by_flag:
            finished(turn(engine, SECOND, step=10, end=True))
        else:
            assert engine.create_request().end(1) == Status.OK
        assert metrics(engine).cached_blocks == 0
        assert_idle(engine)
