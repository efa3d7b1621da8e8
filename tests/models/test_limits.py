"""Requests at and beyond what can be served. Each fails alone, and says why."""

import numpy as np
import pytest

from tests.support.oracle import random_ids
from tests.support.serving import array_module, finished, generate, open_engine, submit
from tmcy import GenerationConfig, Status


def assert_fails(output, status, *words):
    assert (output.wait(60), output.finish_reason, output.token_ids) == (status, "error", [])
    assert all(word in output.error for word in words), output.error


def test_the_context_ends_an_answer_or_refuses_a_prompt(tiny, device):
    with open_engine(tiny, device, session_len=128) as engine:
        for length, max_new_tokens, expected in (127, 512, 1), (120, None, 8):
            output = generate(engine, random_ids(length), max_new_tokens)
            assert (len(output.token_ids), output.finish_reason) == (expected, "length")
            tiny.assert_greedy(random_ids(length), output.token_ids, device)
        assert_fails(submit(engine, random_ids(128)), Status.TOO_LONG, "128")
        assert_fails(submit(engine, random_ids(131)), Status.TOO_LONG, "131", "128")


def test_a_prompt_larger_than_the_pool_is_refused_at_once(tiny, device):
    with open_engine(tiny, device, cache_max_entry_count=2) as engine:
        output = submit(engine, random_ids(200))
        assert output.done
        assert_fails(output, Status.TOO_LONG, "200", "128")
        assert len(generate(engine, random_ids(100), 100).token_ids) == 28


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "empty"),
        ([5, -1], {}, "-1"),
        ([512], {}, "512"),
        ([2**40], {}, "input_ids"),
        ([1.5], {}, "input_ids"),
        ("text", {}, "input_ids"),
        ([5], {"stop_token_ids": [512]}, "stop_token_ids"),
        ([5], {"bad_token_ids": [[512, 3]]}, "bad_token_ids"),
        ([5], {"logit_bias": {512: 1}}, "logit_bias"),
    ],
)
def test_bad_ids_are_refused_and_the_next_request_succeeds(engine, tiny, device, prompt, options, named):
    assert_fails(submit(engine, prompt, **options), Status.INVALID, named)
    tiny.assert_greedy([511, 0], generate(engine, [511, 0], 2).token_ids, device)


@pytest.mark.parametrize("field", ["stop_token_ids", "bad_token_ids"])
def test_negative_ids_are_refused_where_the_config_is_built(field):
    with pytest.raises(ValueError, match=field):
        GenerationConfig(**{field: [-1]})


@pytest.mark.parametrize("ids", [[5, 512], [-1, 5], [2**32 + 5], [[5, 6]], [5.0]], ids=str)
def test_bad_ids_in_an_array_are_refused_too(engine, device, ids):
    assert_fails(submit(engine, array_module(device).asarray(np.array(ids))), Status.INVALID, "input_ids")


def test_overflow_is_an_error_that_suggests_bfloat16(tiny, device):
    scale = 1000 if device == "cuda" else 1e25  # the CPU computes in float32
    scaled = {name: tensor * scale for name, tensor in tiny.tensors.items() if "gate_proj" in name or "up_proj" in name}
    with open_engine(tiny, device) as engine:
        engine.update_weights(scaled)
        for options in {}, {"do_sample": True}:
            assert_fails(submit(engine, random_ids(9), **options), Status.FAIL, "bfloat16")
        for options in {"prompt_logprobs": 1}, {"output_logits": "all"}, {"output_last_hidden_state": "generation"}:
            assert_fails(submit(engine, random_ids(9), 0, **options), Status.FAIL, "bfloat16")
        engine.update_weights(tiny.tensors)
        assert len(generate(engine, random_ids(9), 0, prompt_logprobs=1).prompt_logprobs) == 8
    if device == "cuda":
        with open_engine(tiny, device, dtype="bfloat16") as engine:
            engine.update_weights(scaled)
            assert len(generate(engine, random_ids(9)).token_ids) == 8


def test_one_requests_nan_reaches_neither_its_neighbours_nor_the_next_owner_of_its_blocks(tiny, device):
    poison = {"input_embeddings": np.full((60, 128), np.nan, np.float32), "input_embedding_ranges": [[0, 60]]}
    with open_engine(tiny, device, cache_max_entry_count=2) as engine:
        neighbour = submit(engine, random_ids(5, 1), 50)
        assert_fails(submit(engine, random_ids(60), 2, **poison), Status.FAIL, "NaN")
        tiny.assert_greedy(random_ids(5, 1), finished(neighbour).token_ids, device)
        for output in [submit(engine, random_ids(3), 5) for _ in range(2)]:
            tiny.assert_greedy(random_ids(3), finished(output).token_ids, device)
