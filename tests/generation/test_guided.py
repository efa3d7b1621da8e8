"""Grammars. The model's weights are random, so whatever form its text has comes from the masks."""

import itertools
import json
import math
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.engine.rig import together
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import finished, generate, generate_all, open_engine, submit
from tmcy import Status
from tmcy.text.grammar import GrammarCompiler

EOS = 2
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "pet": {"$ref": "#/$defs/pet"}},
    "required": ["name", "pet"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "龘"]}, {"type": "integer", "minimum": 10, "maximum": 99}]}},
}
SAMPLED = {"do_sample": True, "top_k": 0, "temperature": 1.5}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def tokenizer(tiny_chat):
    return Tokenizer.from_file(str(tiny_chat.path / "tokenizer.json"))


def text_of(output, tokenizer):
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", EOS)
    assert max(output.token_ids) < tokenizer.get_vocab_size()
    return tokenizer.decode(output.token_ids[:-1], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "regex_schema", "regex_schema": r"[0-9]{3}-[a-z]{2,5}"}, r"[0-9]{3}-[a-z]{2,5}"),
        ({"type": "choice", "choice": ["yes", "no", "世界"]}, "yes|no|世界"),
        ({"type": "grammar", "grammar": 'start: "(" /[ab]/ ("+" /[ab]/)? ")"'}, r"\([ab](\+[ab])?\)"),
    ],
)
def test_text_follows_a_regex_a_choice_or_a_grammar(engine, tokenizer, response_format, pattern):
    shared = {"max_new_tokens": 20, "response_format": response_format}
    requests = [([5], shared), *(([5], shared | SAMPLED | {"random_seed": seed}) for seed in range(12))]
    texts = {text_of(output, tokenizer) for output in generate_all(engine, requests)}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_json_object_parses(engine, tokenizer):
    closers = {tokenizer.token_to_id(piece): 12 for piece in '"}]'}  # or random weights would never finish
    options = {"max_new_tokens": 300, "response_format": {"type": "json_object"}, "logit_bias": closers, **SAMPLED}
    for output in generate_all(engine, [([5], options | {"random_seed": seed}) for seed in range(4)]):
        assert isinstance(json.loads(text_of(output, tokenizer)), dict)


def test_a_grammar_takes_the_likeliest_allowed_token_and_renormalises(engine, tiny_chat, tokenizer):
    digits = [tokenizer.token_to_id(digit) for digit in "0123456789"]
    options = {"response_format": {"type": "regex", "regex": "[0-9]"}, "logprobs": 20, "logprobs_mode": "processed"}
    (logprobs,) = generate(engine, [5], 1, **options, **SAMPLED).logprobs
    assert sorted(logprobs) == digits
    assert sum(map(math.exp, logprobs.values())) == pytest.approx(1, abs=1e-4)
    assert generate(engine, [5], 1, **options).token_ids == [max(digits, key=tiny_chat.logits([5])[0].__getitem__)]


def test_an_answer_that_is_cut_short_says_length(engine):
    assert generate(engine, [5], 3, response_format=schema_format(SCHEMA)).finish_reason == "length"


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "regex_schema", "regex_schema": "(ab"},
        schema_format({"$ref": "#/$defs/missing"}),
        {"type": "grammar", "grammar": "start: undefined"},
        {"type": "yaml"},
    ],
)
def test_a_bad_grammar_fails_its_own_request_and_gives_no_text(engine, tiny_chat, device, response_format):
    neighbour = submit(engine, [5, 6], 30, ignore_eos=True)
    output = submit(engine, [5], response_format=response_format)
    assert (output.wait(60), output.finish_reason, output.token_ids) == (Status.INVALID, "error", [])
    assert "response_format" in output.error
    tiny_chat.assert_greedy([5, 6], finished(neighbour).token_ids, device)


def test_a_grammar_that_bans_leave_no_way_through_is_an_error(engine, tokenizer):
    options = {"response_format": {"type": "regex", "regex": "7"}, "bad_token_ids": [tokenizer.token_to_id("7")]}
    output = submit(engine, [5], **options)
    assert (output.wait(60), output.token_ids) == (Status.FAIL, [])


def test_guided_and_free_requests_mix_under_chunking_and_preemption(tiny_chat, tokenizer, device):
    guided = {"max_new_tokens": 300, "response_format": schema_format(SCHEMA), **SAMPLED}
    free = {"max_new_tokens": 24, "ignore_eos": True}
    requests = [(random_ids(56, i), free if i % 2 else guided | {"random_seed": i}) for i in range(32)]
    with open_engine(tiny_chat, device, max_prefill_token_num=40, cache_max_entry_count=10) as engine:
        generate(engine, [5], 1, response_format=guided["response_format"])  # compiled, so that they arrive together
        outputs = generate_all(engine, requests)
        assert engine.get_schedule_metrics(0).partial_prefills > 0
    assert sum(output.metrics.preemptions for output in outputs[::2]) > 0
    for output in outputs[::2]:
        jsonschema.validate(json.loads(text_of(output, tokenizer)), SCHEMA)
    for (prompt, _), output in zip(requests[1::2], outputs[1::2], strict=True):
        tiny_chat.assert_greedy(prompt, output.token_ids, device)


@pytest.mark.parametrize("async_", [0, 1])
def test_a_late_mask_delays_its_own_request_and_changes_nothing_else(tiny_chat, device, monkeypatch, async_):
    options = {"response_format": {"type": "regex", "regex": "[a-z]{200}"}, "logprobs": 0, "output_logits": "all"}
    fill, calls, prompt = GrammarCompiler.advance_and_fill, itertools.count(), random_ids(64)
    with open_engine(tiny_chat, device, async_=async_) as engine:
        on_time = generate(engine, prompt, 6, **options)
        monkeypatch.setattr(
            GrammarCompiler, "fill_masks", lambda *a: (fill(*a[:5]), {0} if next(calls) % 5 < 4 else set())
        )
        with together(engine):
            guided, free = submit(engine, prompt, 6, **options), submit(engine, [5], 20, ignore_eos=True)
        assert finished(free).metrics.finish_time < finished(guided).metrics.finish_time
    tiny_chat.assert_greedy([5], free.token_ids, device)
    assert guided.token_ids == on_time.token_ids and len(guided.logprobs) == 6
    logits = [to_numpy(output.tensors["logits"]) for output in (guided, on_time)]
    np.testing.assert_allclose(*logits, atol=LOGIT_TOLERANCE[device])
