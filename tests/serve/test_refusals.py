"""Bad requests, limits and keys."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.rig import DEADLINE
from tests.pipeline.support import eventually, tokens_until_idle
from tests.serve.support import ENDLESS_STREAM, HELLO, error_of, serving
from tmcy.serve.core import routing
from tmcy.serve.core.parsing import Outline, outline
from tmcy.serve.core.schema import Part
from tmcy.serve.settings import MAX_VALUES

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
        ({"logprobs": 21}, "the limit is 20"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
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
    assert error_of(served.http.get("/v1/images"))[0] == 404
    assert error_of(served.http.get("/v1/completions"))[0] == 405


@given(
    st.recursive(st.text('[]{}",\\a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('["\\'), inner)),
    st.integers(1, 9),
)
def test_a_body_is_measured_outside_its_strings_wherever_it_is_sliced(value, step):
    def measure(item):
        if isinstance(item, str):
            return Outline(0, 1, 0)
        inner = [measure(child) for child in (item.values() if isinstance(item, dict) else item)]
        return Outline(
            1 + max((each.depth for each in inner), default=0),
            1 + sum(each.objects for each in inner) + len(item) * isinstance(item, dict),
            max(0, len(item) - 1) + sum(each.commas for each in inner),
        )

    assert outline(json.dumps(value).encode(), step) == measure(value)


@pytest.mark.parametrize(
    ("path", "fields", "complaint"),
    [
        ("/v1/completions", {"prompt": [1] * 200_000 + [None]}, "prompt.200000: a token id must be an integer"),
        ("/v1/completions", {"prompt": [[1], [2, 3, "x"]]}, "prompt.1.2: "),
        ("/v1/completions", {"prompt": ["a", "b", 3]}, "prompt.2: Input should be a valid string"),
        ("/v1/completions", {"prompt": [1] * 300_000}, "300000 tokens, and session_len is 2048"),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [1, 1, -1, -1]}, "stop_token_ids.2: "),
        ("/v1/completions", {"prompt": [[]] * MAX_VALUES}, f"the limit is {MAX_VALUES}"),
        ("/v1/completions", {"prompt": "a", "response_format": {"x": [1] * 300_000}}, f"the limit is {MAX_VALUES}"),
        ("/v1/completions", {"prompt": [10**500] * 1000}, "more than 400 digits"),
        ("/v1/completions", {"prompt": "a", "x" * 10**6: 1}, "unknown field 'xxx"),
        ("/v1/completions", {"prompt": "lazy dog " * 400_000}, "at least"),
        ("/v1/chat/completions", {"messages": [*HELLO, *[{"role": 1}] * 50_000]}, "messages.1.role: "),
        ("/v1/responses", {"input": [*HELLO, {"type": "function_call", "name": "f"}]}, "input.1.call_id: Field req"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "not 'input_image'"),
        ("/generate", {"input_ids": [1, 2.5], "model": None}, "input_ids.1: "),
        ("/detokenize", {"tokens": [1, 2, 512]}, "tokens.2: "),
        ("/tokenize", {"prompt": "#" * 10**6}, "the most that are counted"),
    ],
)
def test_a_fault_in_a_long_body_is_named_with_its_position(served, path, fields, complaint):
    status, message = error_of(served.http.post(path, json={"model": "tiny"} | fields))
    assert status == 400 and complaint in message and len(message) <= 1000


def test_every_list_in_every_body_stops_at_its_first_fault(served):
    def kinds(base):
        return [kind for child in base.__subclasses__() for kind in (child, *kinds(child))]

    def lists(schema):
        if isinstance(schema, dict):
            children = [child for key, child in schema.items() if key != "serialization"]
        else:
            children = schema if isinstance(schema, (list, tuple)) else ()
        own = [schema] if isinstance(schema, dict) and schema.get("type") == "list" and "items_schema" in schema else []
        return own + [found for child in children for found in lists(child)]

    found = [each for kind in kinds(Part) for each in lists(kind.__pydantic_core_schema__)]
    assert len(found) > 30 and all(each.get("fail_fast") for each in found)


def test_a_small_request_does_not_wait_behind_large_ones(served, monkeypatch):
    parse, entered, release = routing.parse, [], threading.Event()

    def slow_when_large(content, kind):
        if len(content) > 10**6:
            entered.append(kind)
            release.wait(120)
        return parse(content, kind)

    monkeypatch.setattr(routing, "parse", slow_when_large)
    large = {"model": "tiny", "prompt": "lazy dog " * 120_000}
    with ThreadPoolExecutor(20) as pool:
        refusals = [pool.submit(served.http.post, "/v1/completions", json=large) for _ in range(20)]
        try:
            eventually(lambda: entered)
            assert served.complete(max_tokens=1).usage.completion_tokens == 1 and len(entered) == 1
        finally:
            release.set()
    assert {each.result().json()["error"]["code"] for each in refusals} == {"context_length_exceeded"}


def test_half_sent_large_bodies_hold_bounded_memory_and_block_no_small_request(pipe, monkeypatch):
    monkeypatch.setattr(routing, "HELD_BODIES", 2)
    head = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 400000\r\n\r\n"
    large = b'{"prompt": "a"}'.ljust(300_000)

    def status_of_large():
        return served.http.post("/tokenize", content=large, headers=AS_JSON).status_code

    with serving(pipe, max_body_bytes=400_000) as served:
        with ExitStack() as stack:
            # Three pass the limit by one byte. So one is refused, in any order, once all three have been read.
            half_sent = [stack.enter_context(socket.create_connection(served.address)) for _ in range(3)]
            for connection in half_sent:
                connection.sendall(head + b" " * 266_667)
            (refused,), _, _ = select.select(half_sent, [], [], DEADLINE)
            assert refused.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 429"
            assert status_of_large() == 429
            assert served.complete(max_tokens=1).usage.completion_tokens == 1
        eventually(lambda: status_of_large() == 200)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"structured_outputs": {"grammar": 'start: /[ab]/ "c" loop\nloop: loop "x"'}}, "grammar"),
        ({"structured_outputs": {"choice": ["ab"]}, "min_tokens": 10}, "every token is forbidden"),
    ],
)
def test_a_dead_end_in_mid_answer_is_the_requests_fault(served, fields, complaint):
    status, message = error_of(served.http.post("/v1/completions", json={"model": "tiny", "prompt": "a"} | fields))
    assert status == 400 and complaint in message


def test_grammars_at_and_past_their_limits_get_an_answer_or_a_400(served):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(1500)} | {"d1500": {"type": "integer"}}
    chain = {"model": "tiny", "prompt": "a", "structured_outputs": {"json": {"$ref": "#/$defs/d0", "$defs": links}}}
    assert error_of(served.http.post("/v1/completions", json=chain))[0] == 400
    choices = [f"item {number}" for number in range(2100)]
    assert served.complete(extra_body={"structured_outputs": {"choice": choices}}).choices[0].text in choices


def test_a_null_means_not_given_for_any_field(served):
    nulls = dict.fromkeys(("session_id", "max_tokens", "tools", "audio", "stream_options", "structured_outputs"))
    message = {"role": "user", "content": "Hello", "name": None, "tool_calls": None}
    reply = served.chat(messages=[message], max_completion_tokens=3, seed=1, extra_body=nulls)
    assert reply.choices[0].message == served.chat(max_tokens=3, seed=1).choices[0].message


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
        assert served.http.get("/v1/models", headers={"x-api-key": "key"}).status_code == 200
        for headers in ({}, {"x-api-key": ""}, {"authorization": "Bearer ke"}, {"authorization": "Bearer ö".encode()}):
            for method, path in [("GET", "/v1/models"), ("GET", "/metrics"), ("POST", "/sleep")]:
                assert error_of(served.http.request(method, path, headers=headers))[0] == 401


def test_browsers_are_let_in_only_from_listed_origins(served, pipe):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return "access-control-allow-origin" in server.http.options("/v1/completions", headers=headers).headers

    assert not allowed(served, "http://localhost:1")
    with serving(pipe, allow_origins=["http://localhost:1"], api_keys=["key"]) as listed:
        assert allowed(listed, "http://localhost:1") and not allowed(listed, "http://localhost:2")
