"""How steps are made: batched, chunked, overlapped and replayed, with no wait for the compute stream and no GIL."""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.engine.rig import DEADLINE, ROOT, Redirected, assert_idle, executor, metrics, open_on, spied, together, until
from tests.support.oracle import random_ids, to_numpy
from tests.support.serving import finished, generate, open_engine, submit
from tmcy.backend.reference.device import ReferenceDevice

PROMPTS = [random_ids(length, seed) for seed, length in enumerate([1, 60, 64, 120, 129, 190])]

MECHANISMS = {
    "none": ({}, set()),
    "async": ({"async_": 1}, {"overlapped_steps"}),
    "chunking": ({"max_prefill_token_num": 50}, {"partial_prefills"}),
    "preemption": ({"cache_max_entry_count": 10}, {"preemptions"}),
    "all": (
        {"async_": 1, "max_prefill_token_num": 50, "cache_max_entry_count": 10, "enable_prefix_caching": False},
        {"overlapped_steps", "partial_prefills", "preemptions"},
    ),
}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_mechanism_happens_and_changes_no_token(tiny, device, mechanism):
    settings, counters = MECHANISMS[mechanism]
    with open_engine(tiny, device, **{"async_": 0, "max_prefill_token_num": 1024} | settings) as engine:
        with together(engine):
            outputs = [submit(engine, prompt, 40) for prompt in PROMPTS]
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            assert len(finished(output).token_ids) == 40
            tiny.assert_greedy(prompt, output.token_ids, device)
        assert_idle(engine)
        snapshot = metrics(engine)
    assert {name for name in MECHANISMS["all"][1] if getattr(snapshot, name)} == counters
    assert snapshot.graph_replays > snapshot.graph_captures > 0


def test_a_request_joins_a_running_batch_and_leaves_before_it(watched, tiny, device):
    engine, spy = watched
    with spy.stopped():
        long = submit(engine, PROMPTS[1], 30)
        spy.step(3)
        short = submit(engine, PROMPTS[2], 2)
        spy.step(8)
        assert short.done and not long.done
    tiny.assert_greedy(PROMPTS[1], finished(long).token_ids, device)
    tiny.assert_greedy(PROMPTS[2], short.token_ids, device)
    assert metrics(engine).steps == 30


def test_a_request_for_tensors_does_not_cost_the_batch_its_graphs(engine, tiny, device):
    with together(engine):
        plain = submit(engine, PROMPTS[1], 6)
        tapped = submit(engine, PROMPTS[2], 6, output_logits="all", output_last_hidden_state="all", prompt_logprobs=0)
    tiny.assert_greedy(PROMPTS[1], finished(plain).token_ids, device)
    assert to_numpy(finished(tapped).tensors["logits"])[-6:].argmax(axis=1).tolist() == tapped.token_ids
    assert metrics(engine).graph_replays == metrics(engine).steps == 6


@pytest.fixture
def few_graphs(monkeypatch, device):
    """A GPU would replay a tiny model's steps as graphs up to thousands of tokens. The CPU stops at 512."""
    if device == "cuda":
        monkeypatch.setattr("tmcy.backend.gpu.model_ops.max_graph_tokens", lambda shape: 512)


@pytest.mark.parametrize("graphed", [True, False])
def test_a_long_mixed_step_is_right_as_a_graph_and_without(tiny, device, graphed, monkeypatch, request):
    if graphed:
        monkeypatch.setattr("tmcy.backend.reference.model.ReferenceModelOps.max_graph_tokens", 2048)
    else:
        request.getfixturevalue("few_graphs")
    prompts = [random_ids(length, length) for length in (1, 700, 400)]
    with open_engine(tiny, device, max_prefill_token_num=2048) as engine:
        with together(engine):
            outputs = [submit(engine, prompt, 3) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            tiny.assert_greedy(prompt, finished(output).token_ids, device)
        assert (metrics(engine).steps, metrics(engine).graph_replays) == (3, 3 if graphed else 2)


def test_more_requests_than_slots_take_turns(tiny, device):
    with open_engine(tiny, device, max_batch_size=3) as engine:
        prompts = [random_ids(5 + seed, seed) for seed in range(20)]
        outputs = [submit(engine, prompt, 1 + len(prompt) % 4) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            tiny.assert_greedy(prompt, finished(output).token_ids, device)
        starts = [output.metrics.scheduled_time for output in outputs]
        assert starts == sorted(starts)


def test_newcomers_that_overflow_the_staging_wait_for_the_next_step(tiny, device):
    bans = [[token, token + 1, 0] for token in range(500)] + [[token, token, 1] for token in range(500)]
    with open_engine(tiny, device, max_batch_size=64) as engine:
        with together(engine):
            outputs = [submit(engine, [5, 9], 1, bad_token_ids=bans) for _ in range(64)]
        for output in outputs:
            tiny.assert_greedy([5, 9], finished(output).token_ids, device)
        assert metrics(engine).steps == 2


WORKLOADS = {
    "a graph": (20, {}),
    "an eager prefill": (600, {"do_sample": True, "repetition_penalty": 1.2, "logprobs": 2}),
    "a grammar": (20, {"response_format": {"type": "regex", "regex": "[a-z]{40}"}}),
    "tensors": (
        20,
        {
            "output_logits": "all",
            "output_last_hidden_state": "all",
            "prompt_logprobs": 1,
            "input_embeddings": np.zeros((2, 128), np.float32),
            "input_embedding_ranges": [(1, 3)],
        },
    ),
}


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("async_", [0, 1])
def test_the_host_waits_only_for_downloads(tiny_chat, device, async_):
    with spied(tiny_chat, device, async_=async_, max_prefill_token_num=1024) as (engine, spy):
        outputs = [submit(engine, random_ids(n), 6, ignore_eos=True, **options) for n, options in WORKLOADS.values()]
        for output in outputs:
            finished(output)
        steps, (_, _, download) = metrics(engine).steps, executor(engine)._streams
        assert [stream for method, stream in spy.calls if method == "synchronize"] == [download.ptr] * steps


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_two_steps_are_submitted_while_the_compute_stream_stands_still(tiny_chat, device, workload):
    """This sees a wait that bypasses the driver too: a blocking copy, say, or a read of a device value."""
    length, options = WORKLOADS[workload]
    with spied(tiny_chat, device, max_prefill_token_num=1024, enable_prefix_caching=False) as (engine, spy):
        generate(engine, random_ids(length), 4, ignore_eos=True, **options)  # loading a kernel may wait for the device
        compute, opened, passed = executor(engine).compute_stream, threading.Event(), []
        with together(engine):
            output = submit(engine, random_ids(length), 4, ignore_eos=True, **options)
            with engine.device.activate(compute):
                if device == "cuda":
                    compute.launch_host_func(lambda _: passed.append(opened.wait(DEADLINE / 6)), None)
                else:  # a strict stream runs nothing until somebody waits for it
                    spy.inner.launch(lambda: passed.append(opened.is_set()))
            spy.calls.clear()
            before_first_wait = []
            spy.on_wait = lambda: (before_first_wait.append(spy.calls.count(("wait", compute.ptr))), opened.set())
        finished(output)
    assert passed == [True]
    assert before_first_wait[0] == (3 if workload == "a grammar" else 2)  # a plan each, and the first step's masks


@pytest.fixture(scope="module")
def idle_driver(tmp_path_factory):
    """The reference backend is Python, so only a compiled driver can show that the loop itself needs no GIL."""
    directory = tmp_path_factory.mktemp("driver")
    shutil.copy(Path(__file__).with_name("idle_driver.pyx"), directory)
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", "idle_driver.pyx"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CXXFLAGS": "-O0", "CFLAGS": "-O0"}
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        return importlib.import_module("idle_driver").IdleDriver()


def test_decoding_runs_to_the_end_while_another_thread_keeps_the_gil(tiny, device, request):
    if device == "cpu":
        engine = open_on(Redirected(ReferenceDevice(strict=False), request.getfixturevalue("idle_driver")), tiny)
    else:
        engine = open_engine(tiny, device)
    options = {"do_sample": True, "repetition_penalty": 1.1, "logprobs": 1}
    interval = sys.getswitchinterval()
    with engine:
        for _ in range(2):  # both phases of every graph
            with together(engine):
                outputs = [submit(engine, [1, 2, 3], count, **options) for count in (4, 7)]
            for output in outputs:
                finished(output)
        sys.setswitchinterval(10 * DEADLINE)  # nobody can take the GIL from this thread now
        try:
            with together(engine):
                outputs = [submit(engine, [1, 2, 3], count, **options) for count in (2000, 2040)]
            until(lambda: outputs[0].metrics.first_token_time)
            at_first, deadline = len(outputs[0].token_ids), time.monotonic() + DEADLINE
            while not outputs[1].done and time.monotonic() < deadline:
                pass
            at_last = [len(output.token_ids) for output in outputs]
        finally:
            sys.setswitchinterval(interval)
        assert at_first < 2000 and at_last == [2000, 2040]
        assert metrics(engine).steady_steps >= 2039


def test_requests_start_in_order_of_priority(tiny, device):
    with open_engine(tiny, device, max_batch_size=1) as engine:
        with together(engine):
            outputs = {priority: submit(engine, [5], 2, priority=priority) for priority in (3, 0, -1, 2)}
            outputs.pop(2).cancel()
        assert sorted(outputs, key=lambda priority: finished(outputs[priority]).metrics.scheduled_time) == [-1, 0, 3]
