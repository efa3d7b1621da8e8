"""A model with recurrent layers gives the logits of one plain pass, however its states are moved, shared and lost."""

import numpy as np
import pytest
import torch

from tests.engine.rig import assert_idle, metrics, together
from tests.support.against_transformers import load_model
from tests.support.families import write_family
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import finished, generate, open_engine, submit
from tmcy import GenerationConfig, SessionParam

LOGITS = {"output_logits": "generation", "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


@pytest.fixture(scope="module")
def reference(model):
    return load_model(model.path, "float32").requires_grad_(False)


@pytest.fixture
def assert_plain(reference, device):
    def check(prompt, output):
        expected = reference(torch.tensor([prompt + finished(output).token_ids])).logits[0, len(prompt) - 1 : -1]
        np.testing.assert_allclose(to_numpy(output.tensors["logits"]), expected, atol=LOGIT_TOLERANCE[device])

    return check


@pytest.mark.parametrize("async_", [0, 1])
def test_prompts_in_chunks_beside_decoding_sequences(model, device, assert_plain, async_):
    prompts = [random_ids(length, length) for length in (1, 2, 62, 129, 64, 150)]
    with open_engine(model, device, max_prefill_token_num=63, async_=async_) as engine:
        with together(engine):
            outputs = [submit(engine, prompt, 6, **LOGITS) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            assert_plain(prompt, output)
        assert metrics(engine).partial_prefills >= 5
        assert_idle(engine)


def test_a_prefix_hit_resumes_at_the_snapshot_of_a_prompt_or_of_an_answer(model, device, assert_plain):
    prompt = random_ids(185)
    with open_engine(model, device, enable_prefix_caching=True) as engine:
        answer = generate(engine, prompt, 10).token_ids
        for ids, hit in (prompt, 128), (prompt[:129], 128), (prompt + answer, 192), (prompt[:100], 0), (prompt, 128):
            assert_plain(ids, output := submit(engine, ids, 3, **LOGITS))
            assert output.metrics.cached_tokens == hit


def test_preempted_sequences_are_computed_again(model, device, assert_plain):
    prompts = [random_ids(120 + seed, seed) for seed in range(4)]
    with open_engine(model, device, cache_max_entry_count=5) as engine:
        with together(engine):
            outputs = [submit(engine, prompt, 12, **LOGITS) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            assert_plain(prompt, output)
        assert metrics(engine).preemptions
        assert_idle(engine)


def test_a_session_continues_rewinds_and_survives_sleep(model, device, assert_plain):
    def turn(ids, step=-1, start=False):
        session = SessionParam(1, step, start, False)
        return finished(
            engine.create_request().forward(ids, GenerationConfig(max_new_tokens=4, **LOGITS), session=session)
        )

    first, second = random_ids(140), random_ids(9, 1)
    with open_engine(model, device) as engine:
        history = first + turn(first, start=True).token_ids
        for step, hit in (144, 128), (135, 128), (70, 0):
            assert_plain(history[:step] + second, output := turn(second, step))
            assert output.metrics.cached_tokens == hit
            history = history[:step] + second + output.token_ids
        engine.sleep(0, 1)
        engine.wake_up(0)
        assert_plain(history + second, turn(second))


def test_logprobs_and_hidden_states(model, reference, device):
    prompt = random_ids(70)
    with open_engine(model, device, max_prefill_token_num=50) as engine:
        output = generate(engine, prompt, 3, logprobs=1, output_last_hidden_state="all")
    expected = reference(torch.tensor([prompt + output.token_ids[:-1]]), output_hidden_states=True)
    tolerance, logprobs = LOGIT_TOLERANCE[device], expected.logits[0, -3:].log_softmax(1)[range(3), output.token_ids]
    np.testing.assert_allclose(
        to_numpy(output.tensors["last_hidden_state"]), expected.hidden_states[-1][0], atol=tolerance
    )
    np.testing.assert_allclose(
        [row[token] for row, token in zip(output.logprobs, output.token_ids, strict=True)], logprobs, atol=tolerance
    )
