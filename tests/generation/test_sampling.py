"""Draws, seeds and logprobs."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.support.draws import agreed_length, distribution
from tests.support.oracle import log_softmax, random_ids
from tests.support.serving import generate, generate_all, open_engine
from tmcy import GenerationConfig, pipeline

BINS = 32


def assert_fits(draws, probabilities, order):
    """Pearson's test, on bins of about equal mass that group tokens which are adjacent in `order`."""
    bins = np.empty(len(order), int)
    bins[order] = np.minimum(BINS * (np.cumsum(probabilities[order]) - probabilities[order]), BINS - 1)
    expected, observed = np.bincount(bins, probabilities, BINS) * len(draws), np.bincount(bins[draws], None, BINS)
    assert np.count_nonzero(expected) >= 4
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 3.0},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
        {"top_p": 0.8},
        {"temperature": 1.5, "top_k": 1500},
        {"temperature": 2.0, "min_p": 0.05},
    ],
    ids=str,
)
def test_frequencies_fit_the_exact_distribution(draw, device, settings):
    vocab, rows, steps = (151_936, 256, 80) if device == "cuda" else (2000, 32, 48)
    logits = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    requests = draw(logits[None], [settings | {"random_seed": row, "max_new_tokens": steps} for row in range(rows)])
    draws, config = np.concatenate([request.token_ids for request in requests]), requests[0].config
    assert len(draws) == rows * steps
    widened = replace(config, top_p=min(1, config.top_p + 1e-4))  # float32 sums may move the edge by a few tokens
    assert distribution(logits, widened)[draws].all()
    assert_fits(draws, distribution(logits, config), np.argsort(-logits))
    assert_fits(draws, distribution(logits, config), np.arange(vocab))


def test_degenerate_settings_take_the_likeliest_token(draw):
    logits = np.random.default_rng(0).normal(0, 1, (1, 300))
    settings = [*({"temperature": t} for t in (0, 1e-40, 1e-5, 2e-5)), {"top_p": 0}, {"top_p": 1e-30}, {"min_p": 1}]
    for request in draw(logits, [row | {"max_new_tokens": 8} for row in [*settings, {"top_k": 1}]]):
        assert request.token_ids == [logits.argmax()] * 8, request.config


def test_a_top_k_outside_the_vocabulary_filters_nothing(draw):
    logits = np.random.default_rng(0).normal(0, 0.1, (1, 300))
    plain, *others = draw(logits, [{"top_k": k, "max_new_tokens": 40} for k in (0, -1, 300, 2**31 - 1)])
    assert len(set(plain.token_ids)) > 30
    assert all(other.token_ids == plain.token_ids for other in others)


@pytest.mark.parametrize("field", ["temperature", "top_p", "min_p", "repetition_penalty"])
def test_a_setting_that_is_nan_is_refused(field):
    with pytest.raises(ValueError, match=field):
        GenerationConfig(do_sample=True, **{field: math.nan})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_fails_its_row_even_if_banned(draw, bad):
    options = [{}, {"do_sample": False}, {"bad_token_ids": [1]}, {"do_sample": False}]
    *failed, sound = draw([[0, bad, 1]] * 3 + [[0, 2, 1]], options)
    assert [(request.finish_reason, request.token_ids) for request in failed] == [("error", [])] * 3
    assert sound.token_ids == [1]


def test_padding_is_never_drawn_when_every_real_logit_is_negative(draw):
    logits = np.concatenate([np.linspace(-9, -8, 1003), np.zeros(21)])[None]
    options = [{"do_sample": False, "logprobs": 1024}, {"max_new_tokens": 100}, {"max_new_tokens": 100, "top_k": 3}]
    greedy, free, narrow = draw(logits, options, vocab=1003)
    assert greedy.token_ids == [1002]
    assert sorted(greedy.logprobs[0]) == list(range(1003))
    assert max(free.token_ids) < 1003
    assert set(narrow.token_ids) == {1000, 1001, 1002}


def test_ids_beyond_the_tokenizer_can_be_drawn_and_fed_back_and_have_no_text(make_checkpoint, device):
    model = make_checkpoint(vocab_size=1003, tokenizer=True)
    with pipeline(model.path, {"device": device, "max_batch_size": 8, "cache_max_entry_count": 16}) as pipe:
        flat = {"max_new_tokens": 60, "do_sample": True, "temperature": 1e4, "top_k": 0, "ignore_eos": True}
        outputs = generate_all(pipe.engine, [([5], flat | {"random_seed": seed}) for seed in range(8)])
        assert 950 < max(max(output.token_ids) for output in outputs) < 1003
        model.assert_greedy([1000, 1001, 1002], generate(pipe.engine, [1000, 1001, 1002]).token_ids, device)
        response = pipe("Hello", GenerationConfig(max_new_tokens=3, logit_bias={1001: 100}))
        assert (response.token_ids, response.text) == ([1001] * 3, "")


def test_the_caller_chooses_raw_or_processed_logprobs(draw):
    shared = {"temperature": 0.5, "logprobs": 2}
    options = [shared, shared | {"logprobs_mode": "processed"}, shared | {"logit_bias": {1: 9}}]
    raw, processed, biased = draw([[2, 0]], options)
    assert raw.logprobs[0][0] == pytest.approx(-0.127, abs=5e-4)
    assert processed.logprobs[0][0] == pytest.approx(-0.018, abs=5e-4)
    assert biased.logprobs[0] == pytest.approx(raw.logprobs[0])


def test_logprobs_hold_the_draw_and_then_the_likeliest_in_order(draw):
    logits = np.random.default_rng(0).normal(0, 1, (1, 5000)).astype(np.float32)
    counts, expected = [0, None, 3, 1024], log_softmax(logits[0].astype(np.float64))
    for count, request in zip(counts, draw(logits, [{"logprobs": count} for count in counts]), strict=True):
        if count is None:
            assert request.logprobs == []
            continue
        (logprobs,) = request.logprobs
        assert list(logprobs) == list(dict.fromkeys([*request.token_ids, *np.argsort(-logits[0])[:count].tolist()]))
        np.testing.assert_allclose(list(logprobs.values()), expected[list(logprobs)], atol=1e-4)


def test_processed_logprobs_leave_out_what_could_not_be_drawn(draw):
    shared = {"logprobs": 4, "logprobs_mode": "processed"}
    greedy, narrow = draw([[0, 1, 1, -5]], [shared | {"do_sample": False}, shared | {"top_k": 2}])
    assert greedy.logprobs == [{1: 0.0}]
    assert narrow.logprobs[0] == pytest.approx({1: math.log(0.5), 2: math.log(0.5)})


def test_the_same_seed_draws_the_same_from_the_same_logits_in_any_row(draw):
    logits = np.random.default_rng(0).normal(0, 1, (1, 300))
    seeds = [11, None, 12, 11 + 2**32, None, 11]
    runs = [tuple(r.token_ids) for r in draw(logits, [{"random_seed": seed, "max_new_tokens": 16} for seed in seeds])]
    assert runs[0] == runs[-1] == tuple(draw(logits, [{"random_seed": 11, "max_new_tokens": 16}])[0].token_ids)
    assert len(set(runs)) == 5


def test_a_seed_gives_the_same_draws_alone_among_others_and_after_preemption(tiny, device):
    prompt = random_ids(50)
    unseeded = {"max_new_tokens": 70, "do_sample": True, "top_k": 0}
    seeded = unseeded | {"random_seed": 11}
    others = [(random_ids(50, seed), unseeded) for seed in range(1, 31)]
    with open_engine(tiny, device) as engine:
        alone = generate(engine, prompt, **seeded)
        among = generate_all(engine, [*others[:15], (prompt, seeded), *others[15:]])[15]
    with open_engine(tiny, device, cache_max_entry_count=2, enable_prefix_caching=False) as engine:
        preempted = generate_all(engine, [(random_ids(30, 1), unseeded | {"max_new_tokens": 90}), (prompt, seeded)])[1]
    assert preempted.metrics.preemptions > 0
    for output in among, preempted:
        agreed_length(tiny, prompt, GenerationConfig(**seeded), output.token_ids, alone.token_ids, device)
