"""Penalties, biases, bans and filters, against transformers' own processors."""

import numpy as np
import pytest

from tests.support.draws import penalized
from tests.support.oracle import LOGIT_TOLERANCE, log_softmax, random_ids
from tests.support.serving import finished, generate, open_engine, submit
from tmcy import GenerationConfig

VOCAB, STEPS, EOS = 24, 12, [0, 7]

CASES = [
    {},
    {"temperature": 0.3},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.1},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"logit_bias": {0: -3.0, 5: 2.5}},
    {"bad_token_ids": [[1], [2, 3], [4, 4, 5]], "logit_bias": {2: 3.0, 4: 4.0}},
    {"min_new_tokens": 6},
    {
        "temperature": 1.4,
        "top_k": 12,
        "top_p": 0.9,
        "min_p": 0.08,
        "repetition_penalty": 1.3,
        "logit_bias": {3: -2.0, 9: 4.0},
        "bad_token_ids": [[9, 9]],
        "min_new_tokens": 4,
    },
]


def processors_of(config, prompt_length):
    import transformers as hf

    biases = {(token,): bias for token, bias in (config.logit_bias or {}).items()}
    processors = [
        biases and hf.SequenceBiasLogitsProcessor(biases),
        hf.RepetitionPenaltyLogitsProcessor(config.repetition_penalty),
        config.bad_token_ids and hf.NoBadWordsLogitsProcessor(config.bad_token_ids),
        config.min_new_tokens and hf.MinNewTokensLengthLogitsProcessor(prompt_length, config.min_new_tokens, EOS),
        hf.TemperatureLogitsWarper(config.temperature),
        config.top_k and hf.TopKLogitsWarper(config.top_k),
        hf.TopPLogitsWarper(config.top_p),
        hf.MinPLogitsWarper(config.min_p),
    ]
    return hf.LogitsProcessorList(filter(None, processors))


def dense(logprobs):
    row = np.full(VOCAB, -np.inf)
    row[list(logprobs)] = list(logprobs.values())
    return row


def test_a_mixed_batch_draws_from_the_distributions_that_transformers_would(draw):
    import torch

    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (STEPS, len(CASES), VOCAB)).astype(np.float32)
    prompts = [[*rng.integers(0, VOCAB, 2 + row).tolist(), 4, 4] for row in range(len(CASES))]
    shared = {"max_new_tokens": STEPS, "ignore_eos": True, "logprobs": VOCAB, "logprobs_mode": "processed"}
    requests = draw(logits, [case | shared for case in CASES], prompts=prompts, eos_ids=EOS)
    for row, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        processors = processors_of(request.config, len(prompt))
        for step in range(STEPS):
            history = torch.tensor([prompt + request.token_ids[:step]])
            expected = processors(history, torch.tensor(logits[step, row][None])).log_softmax(-1)[0].numpy()
            np.testing.assert_allclose(dense(request.logprobs[step]), expected, atol=1e-4, err_msg=f"{CASES[row]}")
            assert np.isfinite(expected[request.token_ids[step]])


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.4},
        {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    ],
)
def test_presence_and_frequency_count_the_output_and_not_the_prompt(draw, penalties):
    logits, prompt = np.random.default_rng(1).normal(0, 2, (1, VOCAB)), [1, 2, 2, 3]
    options = {"max_new_tokens": 30, "logprobs": VOCAB, "logprobs_mode": "processed"}
    (request,) = draw(logits, [options | penalties], prompts=[prompt])
    assert len(set(request.token_ids)) < 20
    for step, logprobs in enumerate(request.logprobs):
        expected = log_softmax(penalized(logits[0], prompt, request.token_ids[:step], request.config))
        np.testing.assert_allclose(dense(logprobs), expected, atol=1e-4)


def test_greedy_honours_penalties_and_token_zero_can_be_banned(draw):
    greedy = {"do_sample": False, "max_new_tokens": 3}
    options = [greedy, greedy | {"repetition_penalty": 10.0}, greedy | {"bad_token_ids": [0]}]
    plain, penalised, banned = draw([[3, 2, 1, -1]], options, prompts=[[3]] * 3)
    assert (plain.token_ids, penalised.token_ids, banned.token_ids) == ([0, 0, 0], [0, 1, 2], [1, 1, 1])


def test_forbidding_every_token_is_an_error_of_that_row_alone(draw):
    stuck, free = draw([[0, 1]], [{"bad_token_ids": [0, 1]}, {"do_sample": False}])
    assert (stuck.finish_reason, stuck.token_ids, free.token_ids) == ("error", [], [1])
    assert "every token is forbidden" in stuck.error


@pytest.mark.parametrize("async_", [0, 1])
def test_a_penalty_reaches_over_40000_tokens_and_spares_the_running_batch(make_checkpoint, device, async_):
    model = make_checkpoint("mistral", sliding_window=32, max_position_embeddings=65536)
    prompt = [*range(3, 200), *random_ids(40_000 - 197, vocab=20)]  # most of what it penalises is at its far end
    config = GenerationConfig(repetition_penalty=1.3)
    settings = {"async_": async_, "max_prefill_token_num": 2048, "cache_max_entry_count": 660}
    with open_engine(model, device, **settings) as engine:
        neighbours = [submit(engine, random_ids(9, seed), 60) for seed in range(3)]
        tokens = generate(engine, prompt, 24, repetition_penalty=config.repetition_penalty).token_ids
        for seed, neighbour in enumerate(neighbours):
            model.assert_greedy(random_ids(9, seed), finished(neighbour).token_ids, device)

    raw = model.logits(prompt[-64:] + tokens[:-1])[63:]  # two windows are all that a position depends on
    assert raw.argmax(axis=1).tolist() != tokens
    for step, token in enumerate(tokens):
        scores = penalized(raw[step], prompt, tokens[:step], config)
        assert scores[token] >= scores.max() - LOGIT_TOLERANCE[device]
