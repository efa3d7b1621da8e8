"""A drafter changes no token and no logprob, whatever it drafts and whatever else the engine does."""

import itertools
import re

import numpy as np
import pytest

from tests.engine.rig import assert_idle, metrics, together
from tests.generation.test_matrix import MECHANISMS, PLAIN, REQUESTS
from tests.support.draws import agreed_length
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import finished, generate, generate_all, open_engine, submit
from tmcy import GenerationConfig, SessionParam, Tokenizer
from tmcy.text.grammar import GrammarCompiler

EVERY_MECHANISM = {key: value for settings, _ in MECHANISMS.values() for key, value in settings.items()}
LOOPING = {"logit_bias": {7: 9.0, 8: 9.0}, "ignore_eos": True}  # most tokens are one of two, which a lookup can guess


def drafting(method, model="", count=3):
    config = {"method": method, "model": model, "num_speculative_tokens": count, "adaptive": False}
    return {"speculative_config": config}


def assert_same(checkpoint, requests, outputs, expected, device):
    compared = 0
    for (prompt, options), ours, theirs in zip(requests, outputs, expected, strict=True):
        length = agreed_length(
            checkpoint, prompt, GenerationConfig(**options), ours.token_ids, theirs.token_ids, device
        )
        compared += length
        for step in range(length if "logprobs" in options else 0):
            pair = [list(run.logprobs[step].values())[:3] for run in (ours, theirs)]
            assert pair[0] == pytest.approx(pair[1], abs=LOGIT_TOLERANCE[device])
    assert compared > 0.7 * sum(len(output.token_ids) for output in expected)


@pytest.fixture(scope="module")
def plain(tiny_chat, device):
    with open_engine(tiny_chat, device, **PLAIN) as engine:
        return generate_all(engine, REQUESTS)


@pytest.mark.parametrize("mechanisms", [PLAIN, EVERY_MECHANISM], ids=["plain", "every mechanism"])
@pytest.mark.parametrize("drafter", ["itself", "near", "unrelated", "ngram"])
def test_the_matrix(plain, tiny_chat, near_copy, make_checkpoint, device, drafter, mechanisms):
    unrelated = make_checkpoint(seed=3, num_hidden_layers=1, num_key_value_heads=1, vocab_size=448)
    models = {"itself": tiny_chat.path, "near": near_copy, "unrelated": unrelated.path}
    settings = drafting("draft_model", models[drafter]) if drafter in models else drafting("ngram")
    with open_engine(tiny_chat, device, **mechanisms, **settings) as engine:
        outputs = generate_all(engine, REQUESTS)
        assert_idle(engine)
        snapshot = metrics(engine)
    assert_same(tiny_chat, REQUESTS, outputs, plain, device)
    assert all(bool(getattr(snapshot, proof)) == (mechanisms is EVERY_MECHANISM) for _, proof in MECHANISMS.values())
    low, high = {"itself": (1 if device == "cpu" else 0.9, 1), "near": (0.2, 0.85)}.get(drafter, (0, 0.05))
    free = [
        each.metrics for each, (_, options) in zip(outputs, REQUESTS, strict=True) if "response_format" not in options
    ]
    assert low <= sum(each.accepted_tokens for each in free) / sum(each.draft_tokens for each in free) <= high
    assert snapshot.draft_tokens == sum(output.metrics.draft_tokens for output in outputs)
    assert snapshot.graph_replays >= snapshot.steps or mechanisms is PLAIN


@pytest.mark.parametrize(
    ("method", "form", "count", "tp"),
    [("eagle3", "3.1", 3, 1), ("eagle3", "3.1", 3, 2), ("dflash", "z-lab", 15, 1), ("dspark", "DeepSpec", 7, 1)],
)
def test_drafters_that_read_features(deep, eagle3, dflash, device, method, form, count, tp):
    speculation = drafting(method, (eagle3 if method == "eagle3" else dflash)(form).path, count)
    if tp > 1 and device == "cuda":
        device = "cpu"  # one GPU cannot hold two ranks of a process
    requests = REQUESTS[:8:2] + [(random_ids(9), {"max_new_tokens": 60, **LOOPING})]
    with open_engine(deep, device) as engine:
        expected = generate_all(engine, requests)
    with open_engine(deep, device, tp=tp, **EVERY_MECHANISM, **speculation) as engine:
        outputs = generate_all(engine, requests)
    assert_same(deep, requests[:-1], outputs[:-1], expected[:-1], device)
    assert 0 < outputs[-1].metrics.accepted_tokens < outputs[-1].metrics.draft_tokens
    assert device == "cuda" or outputs[-1].token_ids == expected[-1].token_ids


def test_stops_and_limits_hold_in_mid_draft(tiny, device):
    prompt = random_ids(60)
    with open_engine(tiny, device, session_len=80, **drafting("draft_model", tiny.path, 7)) as engine:
        whole = generate(engine, prompt, None)
        tiny.assert_greedy(prompt, whole.token_ids, device)
        assert len(whole.token_ids) == 20 and metrics(engine).steps <= 6
        for count in range(2, 12):
            assert generate(engine, prompt, count).token_ids == whole.token_ids[:count]
            stopped = generate(engine, prompt, None, stop_token_ids=[whole.token_ids[count - 2 : count]])
            assert (stopped.token_ids, stopped.finish_reason) == (whole.token_ids[:count], "stop")


@pytest.mark.parametrize("mechanisms", [PLAIN, EVERY_MECHANISM], ids=["plain", "every mechanism"])
def test_output_rows_are_those_of_the_kept_tokens(tiny_chat, near_copy, device, mechanisms):
    """Only a request for the inner layers' states gets no drafts."""
    outputs = {"output_logits": "generation", "output_last_hidden_state": "all", "max_new_tokens": 30}
    requests = [
        (random_ids(110 + n, n), outputs | {"logit_bias": {7: 3.0}, "stop_token_ids": [[7, 7]], "min_new_tokens": 20})
        for n in range(4)
    ]
    requests[0][1]["output_hidden_states"] = "generation"
    with open_engine(tiny_chat, device, **mechanisms, **drafting("draft_model", near_copy)) as engine:
        results = generate_all(engine, requests)
        assert bool(metrics(engine).preemptions) == (mechanisms is EVERY_MECHANISM)
    head = tiny_chat.tensors["lm_head.weight"].astype(np.float32)
    for (prompt, _), output in zip(requests, results, strict=True):
        expected, tolerance = tiny_chat.logits(prompt + output.token_ids[:-1]), LOGIT_TOLERANCE[device]
        np.testing.assert_allclose(to_numpy(output.tensors["logits"]), expected[len(prompt) - 1 :], atol=tolerance)
        np.testing.assert_allclose(to_numpy(output.tensors["last_hidden_state"]) @ head.T, expected, atol=tolerance)
        assert (0 < output.metrics.accepted_tokens < output.metrics.draft_tokens) == (output is not results[0])
    assert {output.finish_reason for output in results[1:]} == {"stop", "length"}


@pytest.mark.parametrize(("tp", "late"), [(1, False), (1, True), (2, False)])
def test_a_grammar_keeps_the_drafts_that_it_allows(tiny_chat, device, monkeypatch, tp, late):
    """Lookup drafts the prompt. The grammar takes its first part, forbids its second, and ends in its third."""
    tokenizer, calls = Tokenizer(str(tiny_chat.path)), itertools.count()
    prompt, pattern = tokenizer.encode("q1z2j3k4x5q6z7; 98765; j8k9x0q1z2j3"), "q1z2j3k4x5q6z7; [a-z]{3}; j8k9x0q"
    options = {"response_format": {"type": "regex", "regex": pattern}, "logprobs": 0, "output_logits": "generation"}
    device = "cpu" if tp > 1 else device
    with open_engine(tiny_chat, device) as engine:
        expected = generate(engine, prompt, 60, **options)
    if late:
        fill = GrammarCompiler.advance_and_fill
        monkeypatch.setattr(GrammarCompiler, "fill_masks", lambda *a: (fill(*a[:5]), set() if next(calls) % 4 else {0}))
    with open_engine(tiny_chat, device, tp=tp, **drafting("ngram", count=5)) as engine:
        output = generate(engine, prompt, 60, **options)
    assert re.fullmatch(pattern, tokenizer.decode(output.token_ids)) and output.finish_reason == "stop"
    assert device == "cuda" or output.token_ids == expected.token_ids
    logits = tiny_chat.logits(prompt + output.token_ids[:-1])[len(prompt) - 1 :]
    np.testing.assert_allclose(to_numpy(output.tensors["logits"]), logits, atol=LOGIT_TOLERANCE[device])
    assert 8 <= output.metrics.accepted_tokens < output.metrics.draft_tokens


def test_outputs_sessions_sleep_and_updates(tiny, make_checkpoint, device):
    prompt, other = random_ids(70), make_checkpoint(seed=1)
    with open_engine(tiny, device, **drafting("draft_model", tiny.path)) as engine:
        with together(engine):
            logits = submit(engine, prompt, 9, output_logits="all", output_last_hidden_state="generation")
            scored = submit(engine, prompt, 9, prompt_logprobs=0)
        ids = prompt + finished(logits).token_ids[:-1]
        np.testing.assert_allclose(to_numpy(logits.tensors["logits"]), tiny.logits(ids), atol=LOGIT_TOLERANCE[device])
        assert len(logits.tensors["last_hidden_state"]) == 9 and logits.metrics.accepted_tokens > 0
        assert len(finished(scored).prompt_logprobs) == 69 and scored.metrics.accepted_tokens > 0

        request, config = engine.create_request(), GenerationConfig(max_new_tokens=70)
        first = finished(request.forward(prompt, config, session=SessionParam(1, end=False)))
        second = finished(request.forward([9], config, session=SessionParam(1, start=False)))
        tiny.assert_greedy([*prompt, *first.token_ids, 9], second.token_ids, device)
        assert second.metrics.cached_tokens == 128 and second.metrics.accepted_tokens > 40

        for level in (1, 2):
            engine.sleep(0, level)
            engine.wake_up(0)
            assert generate(engine, prompt, 20).metrics.accepted_tokens >= 10
        engine.update_weights(other.tensors)
        other.assert_greedy(prompt, generate(engine, prompt, 20).token_ids, device)


@pytest.mark.parametrize("settings", [{"quant_policy": 8}, {"quantization": "int4"}, {"quantization": "fp8"}], ids=str)
def test_quantised_windows(make_checkpoint, device, settings):
    mistral, prompt = make_checkpoint("mistral", sliding_window=70), random_ids(300)
    options = {"logit_bias": {7: 30.0}, "logprobs": 0}  # the tokens are certain, and their logprobs tell of the rest
    runs = []
    for speculation in ({}, drafting("draft_model", mistral.path, 15)):
        with open_engine(mistral, device, cache_max_entry_count=4, **settings, **speculation) as engine:
            runs.append(generate(engine, prompt, 100, **options))
    assert runs[1].metrics.accepted_tokens > 80
    np.testing.assert_allclose(
        *([row[7] for row in run.logprobs] for run in runs), atol=2 * LOGIT_TOLERANCE[device] + 0.02
    )
