"""Bad requests, limits and keys."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.support import tokens_until_idle
from tests.serve.support import ENDLESS_STREAM, HELLO, error_of, serving
from tmcy.serve.guard import nesting

AS_JSON = {"content-type": "application/json"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"prompt": "🦜" * 600}, "2400 tokens, and session_len is 2048"),
        ({"prompt": [5, 512]}, "512"),
        ({"prompt": [2**70]}, "id"),
        ({"prompt": []}, "empty"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": {"text": "a"}}, "prompt: "),
        ({"temperature": -1}, "temperature: "),
        ({"repetition_penalty": float("inf")}, "repetition_penalty"),
        ({"logit_bias": {"512": 1}}, "512"),
        ({"max_token": 5}, "did you mean 'max_tokens'"),
        ({"n": 129}, "the limit is 128"),
        ({"prompt": ["a"] * 100, "n": 100}, "10000 answers"),
        ({"best_of": 3}, "not implemented"),
        ({"stop": ["a"] * 33}, "stop: "),
        ({"response_format": {"type": "regex", "regex": "(ab"}}, "unclosed group"),
    ],
)
def test_a_bad_completion_is_a_400_that_names_the_cause(served, fields, complaint, stream):
    body = json.dumps({"model": "tiny", "prompt": "a", "stream": stream} | fields)
    status, message = error_of(served.http.post("/v1/completions", content=body, headers=AS_JSON))
    assert status == 400 and complaint in message


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "gone"}}}, "'gone'"),
    ],
)
def test_a_bad_chat_is_a_400_that_names_the_cause(served, fields, complaint):
    status, message = error_of(
        served.http.post("/v1/chat/completions", json={"model": "tiny", "messages": HELLO} | fields)
    )
    assert status == 400 and complaint in message


@pytest.mark.parametrize(
    ("content", "headers", "status", "complaint"),
    [
        (b'{"model": ', AS_JSON, 400, "not valid JSON"),
        (b"[]", AS_JSON, 400, "the request: "),
        ('{"model": "tiny"}'.encode("utf-16-le"), AS_JSON, 400, "not UTF-8"),
        (b"[" * 100_000, AS_JSON, 400, "100000 levels deep"),
        (b"{}", {"content-type": "text/plain"}, 415, "Content-Type"),
    ],
    ids=["cut short", "not an object", "UTF-16", "too deep", "not JSON"],
)
def test_an_unreadable_body_is_explained(served, content, headers, status, complaint):
    got, message = error_of(served.http.post("/v1/completions", content=content, headers=headers))
    assert got == status and complaint in message


def test_unknown_routes_and_methods_get_openais_shape_too(served):
    assert error_of(served.http.get("/v1/embeddings"))[0] == 404
    assert error_of(served.http.get("/v1/completions"))[0] == 405


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('["\\'), inner)))
def test_depth_is_measured_outside_strings(value):
    def depth(item):
        children = list(item.values()) if isinstance(item, dict) else item
        return 0 if isinstance(item, str) else 1 + max(map(depth, children), default=0)

    assert nesting(json.dumps(value).encode()) == depth(value)


def test_a_large_body_is_refused_whether_or_not_it_declares_its_size(pipe):
    with serving(pipe, max_body_bytes=100) as served:
        body = json.dumps({"model": "tiny", "prompt": "a"}).encode().ljust(100)
        assert served.http.post("/v1/completions", content=body, headers=AS_JSON).status_code == 200
        for content in (body + b" ", iter([body, b" "])):
            assert error_of(served.http.post("/v1/completions", content=content, headers=AS_JSON))[0] == 413


def test_a_full_queue_refuses_until_there_is_room(pipe):
    small = {"model": "tiny", "prompt": "a", "max_tokens": 1}
    with serving(pipe, max_queue=8) as served:
        with served.http.stream("POST", "/v1/completions", json=ENDLESS_STREAM | {"n": 8}):
            refusal = served.http.post("/v1/completions", json=small)
        assert error_of(refusal)[0] == 429 and refusal.headers["retry-after"] == "1"
        tokens_until_idle(pipe.engine)
        assert served.http.post("/v1/completions", json=small).status_code == 200


def test_with_keys_only_health_is_open(pipe):
    with serving(pipe, api_keys=["other", "key"], allow_sleep=True) as served:
        assert served.complete(max_tokens=1).usage.completion_tokens == 1
        assert served.http.get("/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer ke"}, {"authorization": "Bearer ö".encode()}):
            for method, path in [("GET", "/v1/models"), ("GET", "/metrics"), ("POST", "/sleep")]:
                assert error_of(served.http.request(method, path, headers=headers))[0] == 401


def test_browsers_are_let_in_only_from_listed_origins(served, pipe):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return "access-control-allow-origin" in server.http.options("/v1/completions", headers=headers).headers

    assert not allowed(served, "http://localhost:1")
    with serving(pipe, allow_origins=["http://localhost:1"], api_keys=["key"]) as listed:
        assert allowed(listed, "http://localhost:1") and not allowed(listed, "http://localhost:2")
