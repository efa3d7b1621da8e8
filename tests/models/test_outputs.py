"""Logits, hidden states and the scores of a prompt."""

import numpy as np
import pytest

from tests.support.oracle import LOGIT_TOLERANCE, log_softmax, random_ids, to_numpy
from tests.support.serving import array_module, finished, generate, generate_all, open_engine, submit
from tmcy import PoolingParams, Status, TurboMind


def assert_close(array, expected, device):
    assert np.shape(array) == expected.shape
    np.testing.assert_allclose(to_numpy(array), expected, atol=LOGIT_TOLERANCE[device], equal_nan=False)


def assert_scores(prompt_logprobs, logits, targets, device):
    assert [next(iter(entry)) for entry in prompt_logprobs] == targets
    expected = log_softmax(logits)[np.arange(len(targets)), targets]
    assert_close([entry[target] for entry, target in zip(prompt_logprobs, targets, strict=True)], expected, device)


@pytest.mark.parametrize(("positions", "first"), [("all", 0), ("generation", 199)])
def test_tensors_have_a_row_for_each_position_and_precede_any_processing(engine, tiny, device, positions, first):
    prompt, neighbour = random_ids(200), submit(engine, random_ids(7, 1), 20)
    output = generate(
        engine, prompt, 5, output_logits=positions, output_last_hidden_state=positions, logit_bias={4: 99}
    )
    assert output.token_ids == [4] * 5
    assert all(isinstance(tensor, array_module(device).ndarray) for tensor in output.tensors.values())
    assert_close(output.tensors["logits"], tiny.logits(prompt + [4] * 4)[first:], device)
    assert_close(output.tensors["last_hidden_state"], tiny.hidden(prompt + [4] * 4)[first:], device)
    tiny.assert_greedy(random_ids(7, 1), finished(neighbour).token_ids, device)


def test_tensors_end_where_the_answer_stops(engine, tiny, device):
    output = generate(engine, [5, 6], 50, output_logits="all", logit_bias={4: 99}, stop_token_ids=[[4, 4, 4]])
    assert_close(output.tensors["logits"], tiny.logits([5, 6, 4, 4]), device)


@pytest.mark.parametrize(("positions", "first"), [("all", 0), ("generation", 4)])
def test_a_request_for_no_tokens_gives_the_hidden_states_of_its_prompt(engine, tiny, device, positions, first):
    output = generate(engine, random_ids(5), 0, output_last_hidden_state=positions)
    assert_close(output.tensors["last_hidden_state"], tiny.hidden(random_ids(5))[first:], device)


def test_five_ids_give_four_scores_no_output_and_their_blocks_back(engine, tiny, device):
    prompt = random_ids(5)
    output = generate(engine, prompt, 0, prompt_logprobs=3)
    assert (output.token_ids, output.finish_reason) == ([], "length")
    assert engine.get_schedule_metrics(0).active_blocks == 0
    assert_scores(output.prompt_logprobs, tiny.logits(prompt), prompt[1:], device)
    for entry, row in zip(output.prompt_logprobs, log_softmax(tiny.logits(prompt)), strict=False):
        assert_close(sorted(entry.values())[-3:], np.sort(row)[-3:], device)
    assert generate(engine, [5], 0, prompt_logprobs=0).prompt_logprobs == []


def test_a_cached_prompt_is_scored_in_full_every_time(engine, tiny, device):
    prompt = random_ids(129, 2)
    generate(engine, prompt, 1)
    for _ in range(2):
        output = generate(engine, prompt, 0, prompt_logprobs=0, output_last_hidden_state="all")
        assert_scores(output.prompt_logprobs, tiny.logits(prompt), prompt[1:], device)
        assert_close(output.tensors["last_hidden_state"], tiny.hidden(prompt), device)
    output = generate(engine, prompt, 0, output_last_hidden_state="generation")
    assert output.metrics.cached_tokens == 128
    assert_close(output.tensors["last_hidden_state"], tiny.hidden(prompt)[-1:], device)


def test_outputs_survive_preemption_later_requests_and_close(tiny, device):
    options = {"max_new_tokens": 40, "output_logits": "all", "output_last_hidden_state": "all", "prompt_logprobs": 0}
    options |= {"pooling": PoolingParams("mean"), "output_hidden_states": "all", "hidden_layers": [-1, 0]}
    requests = [(random_ids(50, seed), options) for seed in range(4)]
    with open_engine(tiny, device, cache_max_entry_count=3, max_prefill_token_num=30) as engine:
        outputs = generate_all(engine, requests)
        generate(engine, random_ids(100, 9), **options)
    assert any(output.metrics.preemptions for output in outputs)
    for (prompt, _), output in zip(requests, outputs, strict=True):
        ids = prompt + output.token_ids[:-1]
        assert_close(output.tensors["logits"], tiny.logits(ids), device)
        assert_close(output.tensors["last_hidden_state"], tiny.hidden(ids), device)
        embeddings = tiny.tensors["model.embed_tokens.weight"][ids]
        assert_close(output.tensors["hidden_states"], np.stack([tiny.hidden(ids), embeddings]), device)
        assert_close(output.tensors["pooled"], tiny.hidden(prompt).mean(axis=0), device)
        assert_scores(output.prompt_logprobs, tiny.logits(prompt), prompt[1:], device)


def test_continuations_of_one_context_are_scored_from_its_cache(engine, tiny, device):
    context = random_ids(200, 3)
    for seed in range(3):
        ids = context + random_ids(10, seed)
        output = generate(engine, ids, 0, logprob_start_len=199, logprobs=2)
        assert output.metrics.cached_tokens == (192 if seed else 0)
        assert_scores(output.prompt_logprobs, tiny.logits(ids)[199:], ids[200:], device)
        assert all(len(entry) in (2, 3) for entry in output.prompt_logprobs)
    assert generate(engine, context, 0, logprob_start_len=199).prompt_logprobs == []


@pytest.mark.parametrize("count", [1, 96, 300])
def test_pooling_across_steps_and_beside_other_requests(engine, tiny, device, count):
    prompt, neighbour = random_ids(count, 4), submit(engine, random_ids(7, 1), 20)
    states, start = tiny.hidden(prompt), count // 3
    cut = states[start:, :50].mean(axis=0)
    for params, expected in [
        (PoolingParams(), states[-1]),
        (PoolingParams("mean"), states.mean(axis=0)),
        (PoolingParams("mean", start, dimensions=50, normalize=True), cut / np.linalg.norm(cut)),
    ]:
        pooled = finished(engine.create_request().forward(prompt, pooling=params)).tensors["pooled"]
        assert isinstance(pooled, array_module(device).ndarray) and pooled.dtype == np.float32
        assert_close(pooled, expected, device)
    output = generate(engine, prompt, 3, pooling=PoolingParams())
    assert output.metrics.cached_tokens == (count - 1) // 64 * 64
    assert_close(output.tensors["pooled"], states[-1], device)
    tiny.assert_greedy(prompt, output.token_ids, device)
    tiny.assert_greedy(random_ids(7, 1), finished(neighbour).token_ids, device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprob_start_len": 3}, "logprob_start_len is 3, but the input has 3 tokens"),
        ({"output_hidden_states": "all", "hidden_layers": [3]}, "hidden_layers must be at most 2"),
        ({"pooling": PoolingParams(dimensions=129)}, "dimensions must be at most 128"),
        ({"pooling": PoolingParams("mean", start=3)}, "pooling starts at token 3"),
        ({"pooling": PoolingParams(score=True)}, "no score head"),
        ({"pooling": "mean"}, "must be a PoolingParams"),
    ],
)
def test_outputs_that_cannot_be_had_are_refused(engine, options, message):
    output = submit(engine, [5, 6, 7], 0, **options)
    assert output.wait() == Status.INVALID and message in output.error


def windowed(make_checkpoint, vocab):
    """A position's logits depend on its last 64 tokens alone, so the oracle can check the end of a long prompt."""
    sizes = {"vocab_size": vocab, "max_position_embeddings": 32768}
    return make_checkpoint("mistral", sliding_window=32, tie_word_embeddings=True, **sizes)


def test_scoring_a_long_prompt_takes_no_memory_for_its_logits(make_checkpoint, device, monkeypatch):
    length, vocab, pool = (32_000, 152_000, 0.8) if device == "cuda" else (3000, 4000, 64)
    model, prompt = windowed(make_checkpoint, vocab), random_ids(length, vocab=vocab)
    with TurboMind.from_pretrained(model.path, {"device": device, "cache_max_entry_count": pool}) as engine:
        allocate, taken = engine.device.empty, []
        monkeypatch.setattr(engine.device, "empty", lambda *shape: taken.append(allocate(*shape)) or taken[-1])
        with engine.device.activate():
            free = engine.device.free_bytes()
            scores = generate(engine, prompt, 0, prompt_logprobs=0).prompt_logprobs
            assert free - engine.device.free_bytes() < 0.05 * length * vocab * 4
    assert 0 < sum(array.nbytes for array in taken) < 100 * length
    assert len(scores) == length - 1
    assert_scores(scores[-20:], model.logits(prompt[-100:])[-21:], prompt[-20:], device)


@pytest.mark.gpu
def test_the_last_of_more_than_two_billion_logits_are_right(make_checkpoint):
    model, prompt = windowed(make_checkpoint, 152_000), random_ids(15_000, vocab=152_000)
    with open_engine(model, "cuda", cache_max_entry_count=256, max_prefill_token_num=8192) as engine:
        last = to_numpy(generate(engine, prompt, 1, output_logits="all").tensors["logits"][-20:])
    array_module("cuda").get_default_memory_pool().free_all_blocks()
    assert_close(last, model.logits(prompt[-100:])[-20:], "cuda")
