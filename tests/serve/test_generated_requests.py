"""Requests that Schemathesis makes up from the server's own OpenAPI document, valid and not."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from tests.pipeline.support import open_pipeline
from tests.serve.support import HELLO, serving

CHAT = {"model": "tiny", "messages": HELLO}
GOOD_BODIES = {
    "/v1/completions": {"model": "tiny", "prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": CHAT | {"max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages": CHAT | {"max_tokens": 2},
    "/v1/messages/count_tokens": CHAT,
    "/generate": {"prompt": "a", "max_tokens": 2, "return_logprob": True},
    "/get_ppl": {"input": [3, 4]},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [3]},
    "/v1/encode": {"input": "a"},
    "/abort_request": {"session_id": 1},
    "/update_weights_from_disk": {"model_path": "."},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "."},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), {"input": "a"}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), {"query": "a", "documents": ["b"]}),
}
OTHER_ROUTES = [
    *("/v1/models", "/v1/models/{name}", "/health", "/metrics", "/is_sleeping"),
    *("/sleep", "/wakeup", "/wake_up", "/reset_prefix_cache", "/update_weights"),
]


@pytest.fixture(scope="module")
def small(tiny_chat, tmp_path_factory):
    options = {"allow_training": True, "weights_dir": tmp_path_factory.mktemp("weights"), "tool_call_parser": "hermes"}
    with open_pipeline(tiny_chat, session_len=32) as pipe, serving(pipe, max_queue=8, **options) as served:
        yield served
        assert served.http.get("/health").status_code == 200


def send_generated(served, path, mode, examples):
    """Returns how often each status came."""
    statuses = Counter()
    document = served.http.get("/openapi.json").json()
    [method] = document["paths"][path]
    operation = schemathesis.openapi.from_dict(document)[path][method]

    def send(case):
        response = case.call(base_url=served.url)
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text
        assert response.status_code < 400 or response.json()["error"]["message"]

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        send(case)
        # A whole made-up body fails at its first bad field, so each field also goes alone in a good one.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            case.body = GOOD_BODIES[path] | {name: value}
            send(case)

    check()
    return statuses


def test_every_route_is_tried(small):
    assert small.http.get("/openapi.json").json()["paths"].keys() == {*GOOD_BODIES, *OTHER_ROUTES}


@pytest.mark.parametrize("path", GOOD_BODIES)
def test_no_generated_body_gets_a_500(small, path):
    statuses = sum((send_generated(small, path, mode, examples=25) for mode in schemathesis.GenerationMode), Counter())
    assert statuses[400] and (statuses[200] or any(need in path for need in ("weights", "lora", "classify", "rerank")))


@pytest.mark.parametrize("path", OTHER_ROUTES)
def test_no_other_generated_request_gets_a_500(small, path):
    try:
        assert send_generated(small, path, schemathesis.GenerationMode.POSITIVE, examples=15).total()
    finally:
        small.pipe.engine.wake_up(0)
