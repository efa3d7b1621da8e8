import numpy as np
import pytest

from tmcy.backend.layouts import MAX_PREFIX_TOKENS, MAX_RULES
from tmcy.core.generation_config import GenerationConfig


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-5}, {"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}]
)
def test_degenerate_sampling_is_greedy(settings):
    assert GenerationConfig(do_sample=True, **settings).greedy


@pytest.mark.parametrize("top_k", [-1, 0, 10**9])
def test_top_k_may_be_off_or_beyond_the_vocabulary(top_k):
    assert not GenerationConfig(do_sample=True, top_k=top_k).greedy


def test_sampling_settings_do_nothing_without_do_sample():
    assert GenerationConfig(temperature=1.5, top_k=0).greedy


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (float("nan"), float("inf"), -1, "hot", 10**400, True)],
        *[("max_new_tokens", value) for value in (-1, 1.5, "8", 2**31)],
        *[("stop_token_ids", value) for value in (5, "ab", [-1], [[]], [[1, [2]]], [1.5])],
        *[("logit_bias", value) for value in ([1], {"a": 1}, {1: float("nan")}, {-1: 1})],
        *[("stop_words", value) for value in ([""], [1], 7)],
        ("top_p", 1.01),
        ("min_p", -0.1),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("n", 0),
        ("min_new_tokens", 513),
        ("random_seed", 2**64),
        ("logprobs", 1025),
        ("logprobs_mode", "cooked"),
        ("output_logits", True),
        ("do_sample", "false"),
        ("response_format", "json"),
        ("logits_processors", [print]),
        ("bad_token_ids", list(range(MAX_RULES + 1))),
        ("bad_token_ids", [list(range(MAX_PREFIX_TOKENS + 2))]),
    ],
)
def test_a_malformed_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        GenerationConfig(**{name: value})


def test_numpy_values_and_json_keys_become_plain_ones():
    config = GenerationConfig(
        max_new_tokens=3.0, stop_token_ids=[np.int32(4), np.array([5, 6])], logit_bias={"7": np.float32(1)}
    )
    assert type(config.max_new_tokens) is int
    assert config.stop_phrases == [(4,), (5, 6)]
    assert config.logit_bias == {7: 1.0}


def test_a_snapshot_is_checked_again_and_shares_no_list():
    config = GenerationConfig(stop_token_ids=[[1, 2]])
    snapshot = config.snapshot()
    config.stop_token_ids[0].append(3)
    assert snapshot.stop_token_ids == [[1, 2]]
    config.top_p = 2
    with pytest.raises(ValueError, match="top_p"):
        config.snapshot()


def test_an_attribute_assigned_under_a_wrong_name_is_noticed():
    config = GenerationConfig()
    config.max_tokens = 5
    with pytest.raises(ValueError, match="did you mean 'max_new_tokens'"):
        config.snapshot()
