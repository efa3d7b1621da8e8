"""The facade's calls, in order and out of it."""

from __future__ import annotations

import gc
import json
import threading
import weakref

import pytest

from tests.engine.rig import DEADLINE, executor, until
from tests.support.serving import SMALL, finished, generate, open_engine, submit
from tmcy import GenerationConfig, Status, TensorMap, TurboMind


def engine_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if thread.name.startswith("tmcy-")}


def test_turbominds_own_example_runs_as_written(tiny, device):
    class SomeContext:
        pass

    config_json, called = json.dumps(SMALL | {"device": device}), threading.Event()

    tm = TurboMind(str(tiny.path), config_json, lambda: SomeContext())
    tm.create_weights(0)
    tm.process_weights(0)
    tm.create_engine(0)
    request = tm.create_request()
    output = request.forward([5, 6, 7], GenerationConfig(max_new_tokens=4), callback=called.set)
    assert called.wait(DEADLINE)
    metrics = tm.get_schedule_metrics(0)
    tm.sleep(0, 1)
    tm.wake_up(0, {"default"})

    tiny.assert_greedy([5, 6, 7], output.token_ids, device)
    assert (metrics.generated_tokens, tm.is_dummy_node(), tm.is_sleeping) == (4, False, False)
    assert isinstance(tm.get_weights(0), TensorMap) and set(tm.get_weights(0)) == set(tiny.tensors)
    assert finished(request.forward([5, 6, 7], GenerationConfig(max_new_tokens=4))).token_ids == output.token_ids
    tm.close()


def test_calls_out_of_order_name_what_is_missing_and_change_nothing(tiny, device):
    def refused(call, *arguments, match):
        with pytest.raises(RuntimeError, match=match):
            getattr(tm, call)(*arguments)

    tm = TurboMind(tiny.path, SMALL | {"device": device})
    for call in ("get_weights", "process_weights", "create_engine"):
        refused(call, 0, match=f"{call} needs create_weights")
    refused("update_weights", {}, match="needs create_weights")
    tm.create_weights(0)
    refused("create_weights", 0, match="already")
    refused("create_engine", 0, match="needs process_weights")
    tm.process_weights(0)
    refused("create_request", match="needs create_engine")
    for call in ("sleep", "wake_up", "get_schedule_metrics"):
        refused(call, 0, match=f"{call} needs create_engine")
    tm.create_engine(0)
    refused("create_engine", 0, match="already")
    with pytest.raises(IndexError, match="only rank"):
        tm.sleep(1)
    tiny.assert_greedy([4], generate(tm, [4]).token_ids, device)
    tm.close()
    tm.close()
    refused("create_request", match="after close")
    for call in ("sleep", "wake_up", "get_weights", "create_engine"):
        refused(call, 0, match="after close")


def test_closing_cancels_what_runs_and_an_old_handle_is_refused(watched):
    engine, spy = watched
    handle, calls = engine.create_request(), []
    with spy.stopped():
        outputs = [submit(engine, [1, 2], 1000) for _ in range(40)]
        spy.step(4)
        closer = threading.Thread(target=engine.close)
        closer.start()
        assert outputs[-1].wait(DEADLINE) == outputs[-2].wait(DEADLINE) == Status.CANCEL
        until(lambda: handle.forward([1]).status == Status.INACTIVE)
    closer.join()
    assert {output.status for output in outputs} == {Status.CANCEL} and len(outputs[0].token_ids) >= 4
    late = handle.forward([1], callback=lambda: calls.append(1))
    assert (late.status, late.error, calls) == (Status.INACTIVE, "the engine is closed", [1])


def test_closing_ends_every_thread_and_frees_pinned_buffers_without_the_collector(tiny, device):
    before = engine_threads()
    gc.disable()
    try:
        with open_engine(tiny, device) as engine:
            finished(engine.create_request().forward([1], GenerationConfig(max_new_tokens=3), callback=lambda: None))
            pinned = weakref.ref(executor(engine).model.generation.sampling.logprobs[0].host)
        until(lambda: engine_threads() <= before)
        assert pinned() is None and not any(engine.memory_usage().values())
    finally:
        gc.enable()


def test_a_dropped_engine_finishes_its_requests_and_then_closes_itself(tiny, device):
    before = engine_threads()
    output = submit(open_engine(tiny, device), [1, 2], 20)
    gc.collect()
    assert len(finished(output).token_ids) == 20
    until(lambda: engine_threads() <= before)


def test_a_callback_may_close_the_engine(engine):
    closed = threading.Event()
    engine.create_request().forward(
        [1], GenerationConfig(max_new_tokens=2), callback=lambda: (engine.close(), closed.set())
    )
    assert closed.wait(DEADLINE) and not any(engine.memory_usage().values())


def test_a_checkpoint_that_fails_to_load_leaves_no_thread(tiny, tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config))
    before = engine_threads()
    with pytest.raises((ValueError, FileNotFoundError), match="safetensors"):
        TurboMind.from_pretrained(tmp_path, SMALL | {"device": device})
    assert engine_threads() <= before
    with TurboMind.from_pretrained(tmp_path, SMALL | {"device": device, "load_format": "random"}) as engine:
        assert len(generate(engine, [1, 2], 3).token_ids) == 3


def test_metrics_can_be_switched_off(tiny):
    with open_engine(tiny, "cpu", enable_metrics=False) as engine:
        assert engine.get_schedule_metrics(0) is None


def test_a_mistaken_argument_is_named_and_changes_nothing(tiny):
    async def coroutine():
        pass

    with open_engine(tiny, "cpu") as engine:
        request = engine.create_request()
        for call, error, named in [
            (lambda: engine.update_weights(None), TypeError, "dict of arrays"),
            (lambda: engine.update_weights(list(tiny.tensors.values())), TypeError, "pairs"),
            (lambda: engine.wake_up(0, None), ValueError, "tags"),
            (lambda: engine.get_weights(0.0), IndexError, "index"),
            (lambda: request.end("seven"), ValueError, "session's id"),
            (lambda: request.forward([1], callback=coroutine), TypeError, "plain function"),
            (lambda: request.forward([1], callback=7), TypeError, "callable"),
        ]:
            with pytest.raises(error, match=named):
                call()
        assert (str(generate(engine, [1]).status), engine.weight_version) == ("FINISH", 0)


def test_a_session_len_beyond_the_models_or_the_caches_is_warned_of(tiny, caplog):
    with open_engine(tiny, "cpu", session_len=4000, cache_max_entry_count=40) as engine:
        assert engine.session_len == 2560
    assert "made for at most 2048" in caplog.text and "holds 2560 tokens" in caplog.text
