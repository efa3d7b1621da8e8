"""Generation on a caller's logits, without an engine."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.oracle import to_numpy
from tests.support.serving import array_module
from tmcy import BatchOp, Generation, GenerationConfig, GenerationRequest, HostComm, TensorMap

LOGITS = np.random.default_rng(0).permuted(np.tile(np.arange(40.0), (2, 1)), axis=1) / 8


@pytest.fixture
def generation(device):
    with closing(Generation("float16", 2, 64, 40, 64, HostComm(), 2, device=device)) as generation:
        yield generation


def queue(generation, phase, requests, logits):
    env = TensorMap(requests=requests, logits=logits)
    for op in BatchOp.SETUP, BatchOp.FORWARD, BatchOp.FETCH:
        generation.run(op, phase, env)
    return env


@pytest.mark.parametrize(
    "arrange",
    [
        lambda xp: xp.asarray(LOGITS.astype(np.float16)),
        lambda xp: xp.asarray(LOGITS.repeat(2, axis=1))[:, ::2],
        lambda xp: xp.asarray(LOGITS.T.astype(np.float32, order="C")).T,
        lambda xp: xp.asarray(np.pad(LOGITS, [(0, 0), (0, 24)], constant_values=np.nan)),
        lambda xp: LOGITS.copy(),
    ],
    ids=["float16", "strided float64", "transposed", "padded", "on the host"],
)
def test_logits_of_any_layout_are_read_right_and_left_alone(generation, device, arrange):
    xp = array_module(device)
    logits, requests = arrange(xp), [GenerationRequest([1], GenerationConfig(bad_token_ids=[[3, 4]])) for _ in range(2)]
    before = to_numpy(logits)
    env = queue(generation, 0, requests, logits)
    assert isinstance(env["output_ids"], xp.ndarray)
    assert env["output_ids"].tolist() == LOGITS.argmax(axis=1).tolist()
    generation.run(BatchOp.UPDATE, 0, env)
    assert [request.token_ids for request in requests] == LOGITS.argmax(axis=1)[:, None].tolist()
    np.testing.assert_array_equal(to_numpy(logits), before)


def test_a_step_may_be_queued_before_the_last_is_read(generation, device):
    config = GenerationConfig(max_new_tokens=5, presence_penalty=100)
    requests, logits = [GenerationRequest([0], config) for _ in range(2)], array_module(device).asarray(LOGITS)
    env = queue(generation, 0, requests, logits)
    for step in range(1, 6):
        previous, env = env, queue(generation, step % 2, requests, logits)
        generation.run(BatchOp.UPDATE, (step - 1) % 2, previous)
    assert [request.token_ids for request in requests] == np.argsort(-LOGITS)[:, :5].tolist()
    assert [request.finish_reason for request in requests] == ["length"] * 2


def test_misuse_is_named_and_loses_nothing(generation):
    env = {"requests": [GenerationRequest([0])], "logits": LOGITS}
    with pytest.raises(RuntimeError, match="due for SETUP"):
        generation.run(BatchOp.FORWARD, 0, env)
    with pytest.raises(ValueError, match="input_ids"):
        generation.run(BatchOp.SETUP, 0, {"requests": [GenerationRequest([40])]})
    generation.run(BatchOp.SETUP, 0, env)
    with pytest.raises(ValueError, match=r"must have shape \(1, 40\)"):
        generation.run(BatchOp.FORWARD, 0, env)
    env["logits"] = LOGITS[:1]
    for op in BatchOp.FORWARD, BatchOp.FETCH, BatchOp.UPDATE:
        generation.run(op, 0, env)
    assert env["requests"][0].token_ids == [LOGITS[0].argmax()]
