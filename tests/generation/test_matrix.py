"""How the engine schedules must change no answer, whatever the requests ask for."""

from itertools import product

import pytest

from tests.support.draws import agreed_length
from tests.support.oracle import LOGIT_TOLERANCE, log_softmax, random_ids
from tests.support.serving import generate, generate_all, open_engine
from tmcy import GenerationConfig

PLAIN = {"async_": 0, "enable_prefix_caching": False, "max_prefill_token_num": 2048}

# What turns each mechanism on, and the metric that proves that it acted.
MECHANISMS = {
    "async": ({"async_": 1}, "overlapped_steps"),
    "chunking": ({"max_prefill_token_num": 40}, "partial_prefills"),
    "preemption": ({"cache_max_entry_count": 8}, "preemptions"),
    "prefix": ({"enable_prefix_caching": True}, "prefix_hit_tokens"),
}

FEATURES = [
    {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
    {"do_sample": True, "random_seed": 7},
    {"logprobs": 3},
    {"response_format": {"type": "regex", "regex": "([a-z]{1,4} [0-9], ){40}"}},
]


def subsets(items):
    return [[item for item, on in zip(items, mask, strict=True) if on] for mask in product((0, 1), repeat=len(items))]


def request(number, features):
    """It shares one block with the others, and grows into a third."""
    options = {"max_new_tokens": 24, "ignore_eos": True, "top_k": 0}
    for feature in features:
        options |= feature
    if "response_format" not in options:  # `agreed_length` knows no grammar, so it could not place a filter's edge
        options |= {"top_k": 40, "top_p": 0.9}
    return random_ids(70, 0) + random_ids(40 + number, 1 + number), options


REQUESTS = [request(number, features) for number, features in enumerate(subsets(FEATURES))]


@pytest.fixture(scope="module")
def baseline(tiny_chat, device):
    with open_engine(tiny_chat, device, **PLAIN) as engine:
        return [generate(engine, prompt, **options) for prompt, options in REQUESTS]


def test_the_baseline_agrees_with_the_oracle(baseline, tiny_chat, device):
    tiny_chat.assert_greedy(REQUESTS[0][0], baseline[0].token_ids, device)
    for (prompt, options), output in zip(REQUESTS, baseline, strict=True):
        assert len(output.logprobs or ()) == (24 if "logprobs" in options else 0)
        expected = log_softmax(tiny_chat.logits(prompt + output.token_ids))[len(prompt) - 1 :]
        for logprobs, row in zip(output.logprobs or (), expected, strict=False):
            assert list(logprobs.values()) == pytest.approx(row[list(logprobs)], abs=LOGIT_TOLERANCE[device])


@pytest.mark.parametrize("mechanisms", subsets(list(MECHANISMS)), ids=lambda names: "+".join(names) or "batching")
def test_scheduling_changes_no_token_and_no_logprob(baseline, tiny_chat, device, mechanisms):
    settings = PLAIN | {key: value for name in mechanisms for key, value in MECHANISMS[name][0].items()}
    with open_engine(tiny_chat, device, **settings) as engine:
        outputs = generate_all(engine, REQUESTS)
        metrics = engine.get_schedule_metrics(0)
    assert [name for name, (_, proof) in MECHANISMS.items() if getattr(metrics, proof)] == mechanisms

    compared = 0
    for (prompt, options), output, expected in zip(REQUESTS, outputs, baseline, strict=True):
        config = GenerationConfig(**options)
        length = agreed_length(tiny_chat, prompt, config, output.token_ids, expected.token_ids, device)
        compared += length
        for step in range(length if config.logprobs else 0):
            ours, theirs = (list(run.logprobs[step].values())[:3] for run in (output, expected))
            assert ours == pytest.approx(theirs, abs=LOGIT_TOLERANCE[device])
    assert compared > 0.7 * 24 * len(REQUESTS)
