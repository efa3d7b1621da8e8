"""Input embeddings, and arrays of any layout."""

import numpy as np
import pytest

from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import array_module, finished, generate, open_engine, submit
from tmcy import Status


def soft_rows(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, (count, 128)).astype(np.float16).astype(np.float32)


def assert_last_logits(output, expected, device):
    logits = to_numpy(finished(output).tensors["logits"])[0]
    np.testing.assert_allclose(logits, expected[-1], atol=LOGIT_TOLERANCE[device])


def submit_soft(engine, prompt, rows, ranges, max_new_tokens=1):
    options = {"input_embeddings": rows, "input_embedding_ranges": ranges, "output_logits": "generation"}
    return submit(engine, prompt, max_new_tokens, **options)


def test_embeddings_replace_their_ranges_across_chunks(engine, tiny, device):
    prompt, rows = random_ids(200), soft_rows(25)
    output = submit_soft(engine, prompt, array_module(device).asarray(rows), [[0, 4], [90, 110], [199, 200]], 6)
    replaced = {0: rows[:4], 90: rows[4:24], 199: rows[24:]}
    assert_last_logits(output, tiny.logits(prompt, replaced), device)
    tiny.assert_greedy(prompt, output.token_ids, device, replaced)


def test_the_prefix_cache_tells_embeddings_apart(engine, tiny, device):
    prompt = random_ids(200, 1)
    generate(engine, prompt, 1)
    for seed in range(2):
        output = submit_soft(engine, prompt, array_module(device).asarray(soft_rows(10, seed)), [[70, 80]])
        assert_last_logits(output, tiny.logits(prompt, {70: soft_rows(10, seed)}), device)
        assert output.metrics.cached_tokens == 64
    assert_last_logits(submit(engine, prompt, 1, output_logits="generation"), tiny.logits(prompt), device)


def test_embeddings_are_applied_again_after_preemption(tiny, device):
    prompt, rows = random_ids(40), soft_rows(30)
    with open_engine(tiny, device, cache_max_entry_count=2) as engine:
        submit(engine, random_ids(30, 1), 90, output_logits="generation")  # with arrays too, so it keeps its lead
        output = generate(engine, prompt, 80, input_embeddings=rows, input_embedding_ranges=[[5, 35]])
    assert output.metrics.preemptions > 0
    tiny.assert_greedy(prompt, output.token_ids, device, {5: rows})


@pytest.mark.parametrize(
    "arrange",
    [
        lambda xp, rows: xp.asarray(rows.astype(np.float16).repeat(2, axis=1))[:, ::2],
        lambda xp, rows: xp.asarray(rows.T.copy()).T,
        lambda xp, rows: xp.asarray(rows[::-1].astype(np.float64))[::-1],
        lambda xp, rows: rows.repeat(2, axis=0)[::2],
    ],
    ids=["strided", "transposed", "reversed float64", "strided on the host"],
)
def test_embeddings_of_any_layout_are_read_right(engine, tiny, device, arrange):
    output = submit_soft(engine, [5] * 8, arrange(array_module(device), soft_rows(6)), np.array([[2, 8]]))
    assert_last_logits(output, tiny.logits([5] * 8, {2: soft_rows(6)}), device)


def test_pytorch_tensors_are_accepted(engine, tiny, device):
    import torch

    rows = torch.tensor(soft_rows(6)).bfloat16()
    output = submit_soft(engine, torch.tensor([5] * 8).to(device), rows.to(device), [(2, 8)])
    assert_last_logits(output, tiny.logits([5] * 8, {2: rows.float().numpy()}), device)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint16])
def test_ids_may_be_a_strided_array(engine, tiny, device, dtype):
    ids = random_ids(300, 3)
    output = generate(engine, array_module(device).asarray(np.array(ids, dtype))[::2])
    tiny.assert_greedy(ids[::2], output.token_ids, device)


def test_inputs_may_be_overwritten_once_they_are_submitted(engine, tiny, device):
    xp, prompt = array_module(device), random_ids(150, 4)
    ids, rows = xp.asarray(np.array(prompt, np.int32)), xp.asarray(soft_rows(10).astype(np.float16))
    output = submit_soft(engine, ids, rows, [[140, 150]])
    ids.fill(0)
    rows.fill(0)
    assert_last_logits(output, tiny.logits(prompt, {140: soft_rows(10)}), device)


@pytest.mark.parametrize(
    ("rows", "ranges"),
    [
        (np.zeros((2, 128)), None),
        (None, [[0, 2]]),
        (np.zeros((2, 64)), [[0, 2]]),
        (np.zeros((2, 128), int), [[0, 2]]),
        (np.zeros((3, 128)), [[0, 2]]),
        (np.zeros((2, 128)), [[7, 9]]),
        (np.zeros((2, 128)), [[-1, 1]]),
        (np.zeros((4, 128)), [[0, 2], [1, 3]]),
        (np.zeros((4, 128)), [[4, 6], [0, 2]]),
        (np.zeros((2, 128)), [0, 2, 4]),
    ],
)
def test_unfit_embeddings_are_refused(engine, rows, ranges):
    output = submit_soft(engine, [5] * 8, rows, ranges)
    assert output.wait(60) == Status.INVALID
    assert "input_embedding" in output.error
