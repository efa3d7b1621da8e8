"""The engine as a guest in a process that uses the GPU itself."""

import threading

import numpy as np
import pytest

from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import finished, generate, generate_all, open_engine, submit

pytestmark = pytest.mark.gpu

ROWS = np.random.default_rng(0).normal(0, 0.5, (40, 128)).astype(np.float16)
PROMPT = random_ids(40)
SOFT = {"input_embedding_ranges": [[0, 40]], "output_last_hidden_state": "all"}


@pytest.fixture(scope="module")
def cupy():
    import cupy

    return cupy


@pytest.fixture(scope="module")
def gpu_engine(tiny):
    with open_engine(tiny, "cuda") as engine:
        yield engine


def assert_hidden(hidden, tiny):
    np.testing.assert_allclose(to_numpy(hidden), tiny.hidden(PROMPT, {0: ROWS}), atol=LOGIT_TOLERANCE["cuda"])


def test_inputs_wait_for_a_slow_stream_and_survive_the_reuse_of_their_memory(cupy, gpu_engine, tiny):
    source = 'extern "C" __global__ void stall() { for (long long t = clock64(); clock64() - t < 100000000;); }'
    stall, staged = cupy.RawKernel(source, "stall"), cupy.asarray(ROWS)
    rows = cupy.full_like(staged, np.nan)
    rows[...] = staged * 1  # compiles what is used below
    stall.compile()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        rows = cupy.full_like(staged, np.nan)
        stall((1,), (1,), ())
        rows[...] = staged * 1
        output = submit(gpu_engine, PROMPT, 0, input_embeddings=rows, **SOFT)
        del rows
        squatters = [cupy.full_like(staged, np.nan) for _ in range(8)]
        assert_hidden(finished(output).tensors["last_hidden_state"].copy(), tiny)
        assert all(np.isnan(squatter.get()).all() for squatter in squatters)


def test_an_output_does_not_take_memory_that_the_callers_stream_still_writes(cupy, gpu_engine, tiny):
    big = cupy.ones(1 << 26, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        scratch = [cupy.full(ROWS.shape, np.nan, np.float16) for _ in range(8)]
        for _ in range(100):
            big *= 1
        for array in scratch:
            array.fill(np.nan)
        del array, scratch  # back in this stream's pool, with their writes still queued
        output = generate(gpu_engine, PROMPT, 0, input_embeddings=cupy.asarray(ROWS), **SOFT)
        stream.synchronize()
        assert_hidden(output.tensors["last_hidden_state"], tiny)


def test_device_arrays_go_in_and_out_without_visiting_the_host(cupy, gpu_engine, tiny, monkeypatch):
    to_host, downloaded = gpu_engine.device.to_host, []
    monkeypatch.setattr(gpu_engine.device, "to_host", lambda array: downloaded.append(array.size) or to_host(array))
    output = generate(gpu_engine, cupy.asarray(PROMPT), 0, input_embeddings=cupy.asarray(ROWS), **SOFT)
    assert isinstance(output.tensors["last_hidden_state"], cupy.ndarray)
    assert_hidden(output.tensors["last_hidden_state"], tiny)
    assert sum(downloaded) <= 2  # the least and greatest id


def test_the_callers_device_stream_and_allocator_stay_and_own_the_outputs(cupy, tiny):
    pool, allocator = cupy.cuda.MemoryPool(), cupy.cuda.get_allocator()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        with open_engine(tiny, "cuda") as engine:
            hidden = generate(engine, PROMPT, 0, input_embeddings=ROWS, **SOFT).tensors["last_hidden_state"]
            assert cupy.cuda.get_current_stream() == stream
        assert (cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()) == (stream, pool.malloc)
        assert cupy.cuda.runtime.getDevice() == 0
        assert hidden.nbytes <= pool.used_bytes() < 1 << 20
        assert_hidden(hidden, tiny)
    assert cupy.cuda.get_allocator() == allocator


def test_graphs_are_captured_while_another_thread_allocates_multiplies_and_frees(cupy, tiny):
    stop, products = threading.Event(), []

    def compete():
        size = 64 + len(products) % 7
        ones = cupy.ones((size, size), np.float32)
        products.append(float((ones @ ones)[0, 0]) == size)
        del ones
        cupy.get_default_memory_pool().free_all_blocks()

    def keep_competing():
        try:
            while not stop.is_set():
                compete()
        except Exception as error:
            products.append(error)

    compete()
    rival = threading.Thread(target=keep_competing)
    requests = [(random_ids(5 + i, i), {"max_new_tokens": 4 + 3 * i}) for i in range(24)]
    rival.start()
    try:
        with open_engine(tiny, "cuda") as engine:
            outputs = generate_all(engine, requests)
            assert engine.get_schedule_metrics(0).graph_captures > 0
    finally:
        stop.set()
        rival.join()
    assert len(products) > 1
    assert set(products) == {True}
    for (prompt, _), output in zip(requests, outputs, strict=True):
        tiny.assert_greedy(prompt, output.token_ids, "cuda")
