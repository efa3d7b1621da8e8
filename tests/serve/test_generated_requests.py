"""Requests that Schemathesis makes up from the server's own OpenAPI document, valid and not."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from tests.pipeline.support import open_pipeline
from tests.serve.support import HELLO, error_of, serving

GOOD_BODIES = {
    "/v1/completions": {"model": "tiny", "prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"model": "tiny", "messages": HELLO, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def small(tiny_chat):
    with open_pipeline(tiny_chat, session_len=32) as pipe, serving(pipe, allow_sleep=True, max_queue=8) as served:
        yield served
        assert served.http.get("/health").status_code == 200


def send_generated(served, method, path, mode, examples):
    """Returns how often each status came."""
    statuses = Counter()
    operation = schemathesis.openapi.from_dict(served.http.get("/openapi.json").json())[path][method]

    def send(case):
        response = case.call(base_url=served.url)
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text
        if response.status_code >= 400:
            error_of(response)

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


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("path", GOOD_BODIES)
def test_no_generated_completion_gets_a_500(small, path, mode):
    statuses = send_generated(small, "POST", path, mode, examples=50)
    assert statuses[200] >= 20 and statuses[400] >= 20


@pytest.mark.parametrize(("method", "path"), [("GET", "/v1/models/{name}"), ("POST", "/sleep"), ("POST", "/wakeup")])
def test_no_other_generated_request_gets_a_500(small, method, path):
    try:
        assert send_generated(small, method, path, schemathesis.GenerationMode.POSITIVE, examples=15).total() >= 15
    finally:
        small.pipe.engine.wake_up(0)
