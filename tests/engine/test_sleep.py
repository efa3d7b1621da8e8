"""Sleep and wake."""

from __future__ import annotations

import threading

import numpy as np
import pytest

from tests.engine.rig import DEADLINE, assert_idle, has_task, metrics, open_on, together, until
from tests.support.oracle import random_ids, to_numpy
from tests.support.serving import array_module, generate, open_engine, submit
from tmcy import Status
from tmcy.backend.reference.device import ReferenceDevice

PROMPT = random_ids(70)


def fingerprint(engine):
    """Logprobs from one request and logits from another. Four steps each, so that the phases come round again."""
    replayed = generate(engine, PROMPT[:30], 4, logprobs=5)
    eager = generate(engine, PROMPT, 4, output_logits="all")
    return replayed.logprobs, to_numpy(eager.tensors["logits"]).tobytes()


def test_twenty_cycles_give_identical_logits_and_capture_nothing(engine, device):
    first, captures = fingerprint(engine), metrics(engine).graph_captures
    usage, xp = engine.memory_usage(), array_module(device)
    for cycle in range(20):
        engine.sleep(0, 1 + cycle % 2)
        assert engine.is_sleeping and not any(engine.memory_usage().values())
        with engine.device.activate():
            junk = engine.device.arena()  # takes the freed pages and spoils them
            engine.device.copy(xp.full(1 << 22, np.nan, np.float32), out=junk.empty((1 << 22,), np.float32))
            engine.device.to_host(xp.zeros(1))
            junk.close()
        engine.wake_up(0, ["default"])
        assert fingerprint(engine) == first
    assert (metrics(engine).graph_captures, engine.memory_usage()) == (captures, usage)


@pytest.mark.parametrize("order", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_waking_in_stages_serves_only_after_both(engine, tiny, device, order):
    generate(engine, PROMPT)
    engine.sleep(0, 1)
    engine.wake_up(0, [order[0]])
    assert engine.memory_usage()[order[0]] > 0 == engine.memory_usage()[order[1]]
    assert engine.is_sleeping and submit(engine, PROMPT).status == Status.INACTIVE
    engine.wake_up(0, [order[1]])
    output = generate(engine, PROMPT)
    tiny.assert_greedy(PROMPT, output.token_ids, device)
    assert output.metrics.cached_tokens == 0


def test_repeating_sleep_or_wake_is_harmless_and_bad_arguments_change_nothing(engine, tiny, device):
    engine.wake_up(0, ["default"])
    with pytest.raises(ValueError, match="level"):
        engine.sleep(0, 3)
    assert not engine.is_sleeping
    for level in (1, 1, 2, 1):
        engine.sleep(0, level)
    for tags in (["weights", "cache"], []):
        with pytest.raises(ValueError, match="kv_cache"):
            engine.wake_up(0, tags)
    assert not any(engine.memory_usage().values())
    with pytest.raises(RuntimeError, match="wake_up"):
        engine.update_weights(tiny.tensors)
    engine.wake_up(0, ["weights", "kv_cache"])
    engine.wake_up(0, "default")
    tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)


def test_sleeping_under_load_aborts_each_stream_and_refuses_newcomers(watched, tiny, device):
    engine, spy = watched
    with spy.stopped():
        with together(engine):
            outputs = [submit(engine, PROMPT[:20], 1000) for _ in range(8)]
        streams = [[] for _ in outputs]
        threads = [threading.Thread(target=s.extend, args=[out]) for s, out in zip(streams, outputs, strict=True)]
        threads.append(threading.Thread(target=engine.sleep, args=[0, 1]))
        spy.step(3)
        for thread in threads:
            thread.start()
        until(lambda: submit(engine, PROMPT).status == Status.INACTIVE)
        until(lambda: has_task(engine))  # the sleeper has cancelled them, and waits for the loop
    for thread in threads:
        thread.join(DEADLINE)
    assert [output.finish_reason for output in outputs] == ["abort"] * 8
    assert streams == [output.token_ids for output in outputs] and len(streams[0]) == 4
    assert "asleep" in submit(engine, PROMPT).error and metrics(engine).cached_blocks == 0
    assert_idle(engine)
    engine.wake_up(0)
    tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)


def test_after_level_two_the_caller_must_bring_every_tensor(tiny, device):
    with open_engine(tiny, device, empty_init=True) as engine:
        for _ in range(2):
            assert set(engine.missing_weights()) == set(tiny.tensors)
            engine.update_weights({name: array for name, array in tiny.tensors.items() if name != "model.norm.weight"})
            refused = submit(engine, PROMPT)
            assert refused.status == Status.INACTIVE and "model.norm.weight" in refused.error
            engine.update_weights({"model.norm.weight": tiny.tensors["model.norm.weight"]})
            tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)
            engine.sleep(0, 2)
            engine.wake_up(0)


def test_waking_without_room_says_so_and_can_be_tried_again(tiny):
    device = ReferenceDevice(capacity=64 << 20)
    with open_on(device, tiny) as engine:
        engine.sleep(0, 1)
        trainer = device.arena()
        trainer.empty((device.free_bytes() - (8 << 20),), np.uint8)
        with pytest.raises(MemoryError, match="KV cache and workspace need .* free"):
            engine.wake_up(0)
        assert engine.is_sleeping and engine.memory_usage()["workspace"] == 0
        trainer.close()
        engine.wake_up(0, ["kv_cache"])  # the weights did fit
        tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, "cpu")


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("change", [None, "update", "edit"])
def test_a_wake_that_brings_back_the_checkpoint_in_place_of_an_update_says_so(engine, tiny, caplog, level, change):
    if change == "update":
        engine.update_weights(tiny.tensors)
    elif change == "edit":
        engine.get_weights(0)
        engine.process_weights(0)
    for _ in range(2):
        engine.sleep(0, level)
        engine.wake_up(0)
    assert caplog.text.count("discarded the updated weights") == (level == 2 and change is not None)
