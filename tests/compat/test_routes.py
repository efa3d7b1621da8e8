"""Every route, request field and metric of release 0.1.0's server."""

import pytest

from tests.pipeline.support import open_pipeline
from tests.serve.support import serving

SHARED_FIELDS = {
    "model": "tiny",
    "max_tokens": 3,
    "max_completion_tokens": 3,
    "n": 1,
    "seed": 1,
    "user": "u",
    "stop": ["@@"],
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "logit_bias": {"5": 1.0},
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "ignore_eos": True,
    "min_new_tokens": 3,
    "stop_token_ids": [7],
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "logprobs_mode": "raw",
}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
OWN_FIELDS = {
    "/v1/completions": {"prompt": "Hello", "logprobs": 1, "echo": False, "best_of": 1, "suffix": ""},
    "/v1/chat/completions": {
        "messages": [{"role": "developer", "content": "Hi"}, {"role": "user", "content": "Hello"}],
        "logprobs": True,
        "top_logprobs": 1,
        "tools": [TOOL],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "modalities": ["text"],
        "reasoning_effort": "low",
        "enable_thinking": False,
        "chat_template_kwargs": {},
        "metadata": {},
        "store": False,
        "service_tier": "auto",
        "safety_identifier": "s",
        "prediction": {},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
    },
}
METRICS = """answers_total errors_total tokens_total first_token_seconds answer_seconds queued_answers
    active_seqs waiting_seqs total_blocks active_blocks cached_blocks free_blocks"""


@pytest.fixture(scope="module")
def http(tiny_chat):
    with open_pipeline(tiny_chat) as pipe, serving(pipe, allow_sleep=True) as served:
        yield served.http


@pytest.mark.parametrize("route", OWN_FIELDS)
def test_a_completion_takes_every_released_field(http, route):
    request = SHARED_FIELDS | OWN_FIELDS[route]
    answer = http.post(route, json=request | {"stream": False})
    assert answer.status_code == 200, answer.text
    assert answer.json().keys() >= {"id", "created", "model", "object", "choices", "usage"}
    assert answer.json()["usage"]["completion_tokens"] == 3
    streamed = http.post(route, json=request | {"stream": True, "stream_options": {"include_usage": True}})
    assert '"completion_tokens":3' in streamed.text.replace(" ", "") and streamed.text.endswith("data: [DONE]\n\n")


def test_the_model_is_listed_and_the_server_is_healthy(http):
    (card,) = http.get("/v1/models").json()["data"]
    assert card.keys() >= {"id", "object", "created", "owned_by", "max_model_len"}
    assert http.get("/v1/models/tiny").json() == card
    assert http.get("/health").json()["status"] == "ok"


def test_the_metrics_keep_their_names(http):
    report = http.get("/metrics").text
    assert [name for name in METRICS.split() if f"# TYPE tmcy_{name} " not in report] == []


def test_sleep_and_wake(http):
    assert http.post("/sleep", params={"level": 1}).json()["is_sleeping"] is True
    assert http.get("/is_sleeping").json()["is_sleeping"] is True
    assert http.post("/wakeup", params={"tags": "weights,kv_cache"}).json()["is_sleeping"] is False
