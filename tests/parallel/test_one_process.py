"""Several ranks in one process, on the reference backend."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.rig import DEADLINE, assert_idle, executor, metrics, together, until
from tests.parallel import workload
from tests.support.oracle import random_ids
from tests.support.quantized import awq
from tests.support.serving import SMALL, finished, generate, open_engine, submit
from tmcy import BatchOp, Generation, GenerationConfig, GenerationRequest, SessionParam, Status, TurboMind
from tmcy.comm.world import open_world
from tmcy.text.grammar import GrammarCompiler

PROMPT = random_ids(70)
MODELS = {
    "dense": {"family": "qwen2", "tie_word_embeddings": True, "vocab_size": 520},
    "int4": {"family": "llama", "quantization_config": awq(64)},
    "experts": {"family": "qwen2_moe"},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, make_checkpoint):
    checkpoint = make_checkpoint(tokenizer=True, **MODELS[request.param])
    with open_engine(checkpoint, "cpu", **workload.SETTINGS) as engine:
        return checkpoint, workload.run(engine)


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (4, 1), (1, 2), (2, 2)])
def test_any_split_gives_the_logits_and_tokens_of_one_rank(model, tp, dp):
    checkpoint, expected = model
    with open_engine(checkpoint, "cpu", tp=tp, dp=dp, **workload.SETTINGS) as engine:
        workload.assert_same(workload.run(engine), expected, "cpu")
        snapshots = [engine.get_schedule_metrics(replica * tp) for replica in range(dp)]
        assert all(snapshot.graph_replays for snapshot in snapshots)
        assert dp > 1 or (snapshots[0].preemptions and snapshots[0].partial_prefills)


def test_each_rank_holds_its_share(tiny):
    with open_engine(tiny, "cpu") as whole, open_engine(tiny, "cpu", tp=2) as split:
        for part in ("weights", "kv_cache"):
            shares = [split.memory_usage(index)[part] / whole.memory_usage()[part] for index in range(2)]
            assert shares[0] == shares[1] and 0.5 <= shares[0] < 0.6


@pytest.mark.parametrize("async_", [0, 1])
def test_followers_keep_step_through_cancellations_sessions_and_fresh_seeds(tiny, async_):
    with open_engine(tiny, "cpu", tp=2, async_=async_, max_batch_size=3, enable_prefix_caching=False) as engine:
        request, config = engine.create_request(), GenerationConfig(max_new_tokens=4)
        first = finished(request.forward(PROMPT, config, session=SessionParam(1, end=False)))
        doomed = [submit(engine, [5, index], 1000) for index in range(5)]
        until(lambda: doomed[0].token_ids)
        engine.cancel_all()
        second = finished(request.forward([9], config, session=SessionParam(1, start=False, end=False)))
        tiny.assert_greedy([*PROMPT, *first.token_ids, 9], second.token_ids, "cpu")
        unseeded = generate(engine, [3], 8, do_sample=True, temperature=5.0, output_logits="generation")
        np.testing.assert_allclose(unseeded.tensors["logits"], tiny.logits([3, *unseeded.token_ids[:-1]]), atol=1e-3)
        assert request.end(1) == Status.OK and {output.status for output in doomed} == {Status.CANCEL}
        assert_idle(engine)
        leader, follower = engine._node.engines
        same = ("steps", "generated_tokens", "prefix_hit_tokens", "free_blocks", "free_slots")
        until(lambda: all(leader.board.read()[name] == follower.board.read()[name] for name in same))
        assert metrics(engine).cached_blocks == 0 and not follower._requests


@pytest.mark.parametrize("concurrently", [False, True])
def test_the_ranks_may_be_set_up_in_turn_or_on_a_thread_each(tiny, concurrently):
    with TurboMind(tiny.path, SMALL | {"device": "cpu", "tp": 2}) as engine, ThreadPoolExecutor(2) as pool:
        each = pool.map if concurrently else map
        for step in (engine.create_weights, engine.process_weights, engine.create_engine):
            list(each(step, range(2)))
        list(each(engine.sleep, range(2)))
        list(each(engine.wake_up, range(2)))
        tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, "cpu")
        with pytest.raises(IndexError, match="0 to 1"):
            engine.get_weights(2)
        with pytest.raises(RuntimeError, match="dummy"):
            engine.join()


def test_sleep_wake_and_updates_reach_every_rank(tiny, make_checkpoint):
    other = make_checkpoint(seed=1)

    def check(checkpoint, version):
        with together(engine):
            outputs = [submit(engine, PROMPT) for _ in range(2)]  # one for each replica
        for output in outputs:
            checkpoint.assert_greedy(PROMPT, finished(output).token_ids, "cpu")
            assert output.weight_version == version

    with open_engine(tiny, "cpu", tp=2, dp=2, empty_init=True) as engine:
        assert submit(engine, PROMPT).status == Status.INACTIVE
        engine.update_weights(tiny.tensors)
        check(tiny, 1)
        engine.update_weights(other.tensors)
        engine.sleep(0, 1)
        assert not any(size for index in range(4) for size in engine.memory_usage(index).values())
        engine.wake_up(0)
        check(other, 2)
        engine.sleep(0, 2)
        engine.wake_up(0, ["weights"])
        assert set(engine.missing_weights()) == set(tiny.tensors)
        engine.update_weights(tiny.tensors)
        engine.wake_up(0, ["kv_cache"])
        check(tiny, 3)


def test_a_follower_without_room_to_wake_is_named_and_waking_can_be_repeated(tiny):
    with open_engine(tiny, "cpu", tp=2) as engine:
        engine.sleep(0, 1)
        device = engine._ranks[1].device
        trainer = device.arena()
        trainer.empty((device.free_bytes(),), np.uint8)
        with pytest.raises(MemoryError, match="rank 1: the weights need"):
            engine.wake_up(0)
        assert submit(engine, PROMPT).status == Status.INACTIVE
        trainer.close()
        engine.wake_up(0)
        tiny.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, "cpu")


def test_new_requests_go_to_the_least_loaded_replica_and_sessions_stay(tiny):
    def waiting():
        return [engine.get_schedule_metrics(index).total_seqs for index in range(2)]

    with open_engine(tiny, "cpu", dp=2) as engine:
        request, config = engine.create_request(), GenerationConfig(max_new_tokens=2)
        with together(engine):
            outputs = [submit(engine, [1], 2), request.forward(PROMPT, config, session=SessionParam(7, end=False))]
            outputs += [submit(engine, [1], 2) for _ in range(3)]
            assert waiting() == [3, 2]
        for output in outputs:
            finished(output)
        assert waiting() == [0, 1]
        until(lambda: not engine._node.gateway._live)  # both are idle, so a new request would go to the first
        second = finished(request.forward([9], config, session=SessionParam(7, start=False)))
        assert second.metrics.cached_tokens == 64 and engine.get_schedule_metrics(1).generated_tokens == 6


@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_failed_rank_ends_every_request_of_every_replica_with_its_cause(tiny, monkeypatch, index):
    def fail(*arguments):
        raise OSError("the card fell off the bus")

    with open_engine(tiny, "cpu", tp=2, dp=2, max_batch_size=2) as engine:
        monkeypatch.setattr(executor(engine, index), "capture", fail)
        with together(engine):
            outputs = [submit(engine, [1, 2], 2000) for _ in range(8)]
        for output in outputs:
            assert output.wait(DEADLINE) == Status.FAIL and "the card fell off the bus" in output.error
        until(lambda: isinstance(engine.failure, OSError))
        assert submit(engine, [1]).status == Status.FAIL


def test_a_failed_replica_without_followers_ends_the_others_requests_too(tiny, monkeypatch):
    with open_engine(tiny, "cpu", dp=2, max_batch_size=2) as engine:
        monkeypatch.setattr(executor(engine, 1), "capture", lambda *_: 1 / 0)
        with together(engine):
            outputs = [submit(engine, [1, 2], 2000) for _ in range(8)]
        assert all(output.wait(DEADLINE) == Status.FAIL and "ZeroDivision" in output.error for output in outputs)


def test_an_idle_engine_outlasts_the_timeout_and_a_silent_rank_does_not(tiny, monkeypatch):
    freed = threading.Event()
    with open_engine(tiny, "cpu", tp=2, rank_timeout=2) as engine:
        assert not freed.wait(3)
        generate(engine, [1, 2], 1)
        monkeypatch.setattr(executor(engine, 1), "admit", lambda phase: freed.wait(DEADLINE))
        try:
            output = submit(engine, [1, 2])
            assert output.wait(DEADLINE) == Status.FAIL and "2 s" in output.error
        finally:
            freed.set()


def test_a_rank_that_cannot_start_fails_the_others_with_its_own_error(tiny):
    before = set(threading.enumerate())
    with TurboMind(tiny.path, SMALL | {"device": "cpu", "tp": 2}) as engine:
        for step in (engine.create_weights, engine.process_weights):
            step(0), step(1)
        device = engine._ranks[1].device
        device.arena().empty((device.free_bytes(),), np.uint8)
        engine.create_engine(0)
        with pytest.raises(MemoryError, match="workspace"):
            engine.create_engine(1)
    assert set(threading.enumerate()) <= before


def test_generation_alone_agrees_across_its_group_on_fresh_seeds_and_masks(tiny_chat):
    logits = np.zeros((2, 512), np.float32)

    def rank(group):
        grammars = GrammarCompiler(tiny_chat.path, 512, [2])
        generation = Generation("float32", 2, 64, 512, 512, group, 1, device="cpu", eos_ids=[2], grammars=grammars)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 8}
        guided = GenerationConfig(response_format={"type": "regex", "regex": "[0-9]{20}"}, **options)
        requests = [
            GenerationRequest([1], GenerationConfig(ignore_eos=True, **options)),
            GenerationRequest([1], guided),
        ]
        for op in [BatchOp.SETUP, BatchOp.FORWARD, BatchOp.FETCH, BatchOp.UPDATE] * 8:
            generation.run(op, 0, {"requests": requests, "logits": logits})
        return [request.token_ids for request in requests]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, open_world(2, timeout=DEADLINE))
    assert first == second and all(len(set(tokens)) > 1 for tokens in first)
