"""Changing the weights of a live engine."""

from __future__ import annotations

import threading

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.engine.rig import DEADLINE, has_task, metrics, until
from tests.support.oracle import Checkpoint, random_ids, to_numpy
from tests.support.serving import SMALL, array_module, finished, generate, open_engine, submit
from tmcy import Status, TurboMind

PROMPT = random_ids(140)
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def other(make_checkpoint) -> Checkpoint:
    return make_checkpoint(seed=1)


def logits(engine) -> np.ndarray:
    return to_numpy(generate(engine, PROMPT, 3, output_logits="generation").tensors["logits"])


def test_an_update_equals_a_fresh_load_and_leaves_no_stale_prefix(engine, other, device):
    logits(engine)
    assert metrics(engine).cached_blocks == 2 and generate(engine, [1]).weight_version == 0
    engine.update_weights({name: array_module(device).asarray(array) for name, array in other.tensors.items()})
    assert metrics(engine).cached_blocks == 0 and generate(engine, [1]).weight_version == engine.weight_version == 1
    with open_engine(other, device) as fresh:
        np.testing.assert_array_equal(logits(engine), logits(fresh))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_strided_bfloat16_arrays_are_read_right(engine, other, device, library):
    rounded = {name: array.astype(bfloat16) for name, array in other.tensors.items()}
    if library == "numpy":
        pairs = ((name, np.asfortranarray(array)) for name, array in rounded.items())
    else:
        torch = pytest.importorskip("torch")
        where = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
        tensors = {name: torch.from_numpy(array.T.copy()) for name, array in other.tensors.items()}
        pairs = ((name, torch.nn.Parameter(t.to(where, torch.bfloat16).t())) for name, t in tensors.items())
    engine.update_weights(pairs)
    for name, stored in engine.get_weights(0).items():
        np.testing.assert_allclose(to_numpy(stored), rounded[name].astype(np.float32), atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model.norm.wieght", np.ones(128), ValueError),
        (NORM, np.ones(127), ValueError),
        (NORM, np.ones(128, np.int32), ValueError),
        (NORM, [1.0] * 128, TypeError),
    ],
)
def test_one_unfit_tensor_keeps_the_whole_bucket_out(engine, other, name, value, error):
    before = logits(engine)
    with pytest.raises(error, match=NORM):
        engine.update_weights([("lm_head.weight", other.tensors["lm_head.weight"]), (name, value)])
    assert engine.weight_version == 0 and metrics(engine).cached_blocks == 2
    np.testing.assert_allclose(logits(engine), before, atol=0.05)


def test_no_request_sees_two_versions(watched, tiny, other, device):
    engine, spy = watched
    tensors = list(other.tensors.items())
    with spy.stopped():
        running = submit(engine, PROMPT, 20)
        spy.step(2)
        updater = threading.Thread(target=engine.update_weights, args=[tensors[:9]], kwargs={"finished": False})
        updater.start()
        until(lambda: has_task(engine))
        during = submit(engine, PROMPT, 20)
    updater.join(DEADLINE)
    between = submit(engine, PROMPT, 20)
    assert running.done and during.wait(0.02) == between.status == Status.OK
    engine.update_weights(tensors[9:])
    tiny.assert_greedy(PROMPT, running.token_ids, device)
    for output in (during, between):
        other.assert_greedy(PROMPT, finished(output).token_ids, device)
    assert [output.weight_version for output in (running, during, between)] == [0, 1, 1]


def test_an_update_that_is_cut_short_serves_nothing_until_it_is_repeated(engine, other, device, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.device, "copy", interrupt)
        engine.update_weights(other.tensors)
    assert submit(engine, PROMPT).status == Status.INACTIVE and NORM in engine.missing_weights()
    engine.update_weights(other.tensors)
    other.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)


def test_level_one_sleep_keeps_each_update_and_level_two_returns_to_the_checkpoint(engine, tiny, other, device):
    for level, tensors, expected, version in (1, tiny, tiny, 1), (1, other, other, 2), (2, other, tiny, 0):
        engine.update_weights(tensors.tensors)
        engine.sleep(0, level)
        engine.wake_up(0)
        output = generate(engine, PROMPT)
        expected.assert_greedy(PROMPT, output.token_ids, device)
        assert output.weight_version == version


def test_updating_a_tied_embedding_reaches_the_head(make_checkpoint, device):
    old, new = (make_checkpoint(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    with open_engine(old, device) as engine, open_engine(new, device) as fresh:
        engine.update_weights({name: array for name, array in new.tensors.items() if name != "lm_head.weight"})
        np.testing.assert_array_equal(logits(engine), logits(fresh))


def test_the_caller_can_fill_the_storage_itself_and_is_told_what_it_skipped(tiny, other, device):
    xp = array_module(device)
    with TurboMind(tiny.path, SMALL | {"device": device, "empty_init": True}) as engine:
        engine.create_weights(0)
        weights = engine.get_weights(0)
        for name in set(weights) - {NORM}:
            weights[name][...] = xp.asarray(other.tensors[name])
        engine.process_weights(0)
        engine.create_engine(0)
        assert engine.missing_weights() == [NORM] and NORM in submit(engine, PROMPT).error
        weights[NORM][...] = xp.asarray(other.tensors[NORM])
        engine.process_weights(0)
        other.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, device)


def test_edits_to_loaded_weights_are_served(tiny, device):
    with TurboMind(tiny.path, SMALL | {"device": device}) as engine, open_engine(tiny, device) as plain:
        engine.create_weights(0)
        engine.get_weights(0)["lm_head.weight"][...] *= 2
        engine.process_weights(0)
        engine.create_engine(0)
        np.testing.assert_allclose(logits(engine), 2 * logits(plain), atol=1e-4)
