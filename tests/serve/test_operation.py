"""Disconnects, sleep, failure, metrics and shutdown."""

import json
import logging
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import httpx
import openai
import pytest

from tests.pipeline.support import eventually, open_pipeline, tokens_until_idle
from tests.serve.support import ENDLESS_STREAM, HELLO, error_of, events_of, raw_post, serving
from tmcy.backend.reference.model import ReferenceModelOps

ENDLESS = {"model": "tiny", "ignore_eos": True}
ENDLESS_REQUESTS = {
    "/v1/completions": ENDLESS | {"prompt": "a", "max_tokens": 2000},
    "/v1/responses": ENDLESS | {"input": "a"},
    "/v1/messages": ENDLESS | {"messages": HELLO, "max_tokens": 2000},
    "/generate": {"prompt": "a", "max_tokens": 2000, "ignore_eos": True},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ENDLESS_REQUESTS)
def test_a_disconnect_cancels_the_request(served, path, stream):
    engine = served.pipe.engine
    before = tokens_until_idle(engine)
    with socket.create_connection(served.address) as connection:
        connection.sendall(raw_post(path, ENDLESS_REQUESTS[path] | {"stream": stream}))
        eventually(lambda: engine.get_schedule_metrics().active_seqs)
    assert tokens_until_idle(engine) - before < 2000
    eventually(lambda: served.metrics()["tmcy_queued_answers",] == 0)


def test_a_client_that_stops_reading_keeps_no_turn_and_loses_nothing(pipe):
    body = ENDLESS_STREAM | {"n": 8, "max_tokens": 150, "logprobs": 20, "return_token_ids": True}
    with serving(pipe, max_concurrent_requests=1, send_buffer=4096) as served, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(served.address)
        stalled.sendall(raw_post("/v1/completions", body))
        response = HTTPResponse(stalled)
        response.begin()
        assert served.complete(max_tokens=1).usage.completion_tokens == 1
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert len(chunks) < 8 * 150 == sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)


def test_metrics_count_answers_tokens_and_the_gaps_between_them(pipe):
    with serving(pipe) as served:
        list(served.complete([3, 4, 5], max_tokens=4, n=2, stream=True, extra_body={"ignore_eos": True}))
        streamed = served.metrics()["tmcy_inter_token_seconds_count",]
        served.complete(max_tokens=10, extra_body={"ignore_eos": True})
        values = served.metrics()
    assert values["tmcy_answers_total", "length"] == 3
    assert values["tmcy_tokens_total", "generated"] == 18
    assert values["tmcy_first_token_seconds_count",] == 1
    assert streamed <= 6 and values["tmcy_inter_token_seconds_count",] == streamed + 9
    assert 0 < values["tmcy_inter_token_seconds_sum",] < values["tmcy_answer_seconds_sum",]
    assert values["tmcy_total_blocks",] == pipe.engine.get_schedule_metrics().total_blocks


def test_every_refusal_is_counted_and_logged_without_the_prompt(pipe, caplog):
    secret = {"model": "tiny", "prompt": "a", "response_format": {"type": "regex", "regex": "(secret"}}
    odd_role = {"model": "tiny", "messages": [{"role": "user", "content": {"secret": 1}}]}
    with serving(pipe, api_keys=["key"], max_body_bytes=200) as served:
        served.http.get("/v1/models")
        served.http.headers["x-api-key"] = "key"
        served.http.get("/v1/%1b%0anothing")
        served.http.post("/v1/completions", content="a")
        served.http.post("/v1/messages", json={"system": "a" * 200})
        served.http.post("/v1/completions", json={"model": "tiny", "prompt": ["secret", 1]})
        served.http.post("/v1/chat/completions", json=odd_role)
        served.http.post("/v1/completions", json=secret)
        values, lines = served.metrics(), caplog.messages[:]
        with caplog.at_level(logging.INFO, "tmcy.serve"):
            served.http.post("/v1/completions", json=secret)
    counts = {key[1]: value for key, value in values.items() if key[0] == "tmcy_errors_total"}
    assert counts == {"401": 1, "404": 1, "415": 1, "413": 1, "400": 3}
    assert values["tmcy_refusals_total", "invalid_api_key"] == 1
    assert len(lines) == 7 and all(line.isprintable() and "secret" not in line for line in lines)
    assert lines[4] == "refused POST /v1/completions: 400 invalid_request: prompt.1: Input should be a valid string"
    assert "does not compile" in lines[6] and "(secret" in caplog.messages[-1]


def test_a_periodic_line_reports_throughput_and_queue_while_there_is_work(pipe, caplog):
    caplog.set_level(logging.INFO, "tmcy.serve.status")
    with serving(pipe, log_interval=0.02) as served, served.http.stream("POST", "/v1/completions", json=ENDLESS_STREAM):
        eventually(lambda: re.search(r" [1-9][\d.]* generated tokens/s, 1 running, 0 waiting, KV", caplog.text))


def test_requests_beyond_the_concurrency_limit_wait_their_turn(pipe):
    with serving(pipe, max_concurrent_requests=1) as served, ThreadPoolExecutor(3) as pool:
        tokens_until_idle(pipe.engine)
        before = pipe.engine.get_schedule_metrics().steps
        list(pool.map(lambda _: served.complete(max_tokens=40, extra_body={"ignore_eos": True}), range(3)))
        assert pipe.engine.get_schedule_metrics().steps - before >= 3 * 40  # none shared a step


def test_sleep_is_refused_unless_enabled(served):
    for path in ("/sleep", "/wakeup"):
        status, message = error_of(served.http.post(path))
        assert status == 403 and "--enable-sleep" in message
    assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}


def test_sleep_aborts_streams_and_waking_restores_the_same_answers(pipe):
    with serving(pipe, allow_sleep=True) as served:
        answer = served.complete(temperature=0).choices[0].text
        stream = served.complete(max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        assert served.http.post("/sleep").json() == {"is_sleeping": True}
        assert list(stream)[-1].choices[0].finish_reason == "abort"
        with pytest.raises(openai.InternalServerError, match="503.*asleep"):
            served.complete()
        assert error_of(served.http.post("/wakeup?tags=wieghts"))[0] == 400
        assert served.http.post("/wakeup?tags=weights").json() == {"is_sleeping": True}
        assert served.http.post("/wakeup").json() == {"is_sleeping": False}
        assert served.complete(temperature=0).choices[0].text == answer
        assert error_of(served.http.post("/sleep?level=2"))[0] == 400


def test_a_dead_engine_ends_streams_with_the_cause_and_fails_the_health_check(tiny_chat, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("the card fell out")

    with open_pipeline(tiny_chat) as pipe, serving(pipe) as served:
        assert served.http.get("/health").status_code == 200
        stream = served.complete(max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        responses_stream, anthropic_stream = (
            served.http.send(served.http.build_request("POST", path, json=body | {"stream": True}), stream=True)
            for path, body in ENDLESS_REQUESTS.items()
            if path in ("/v1/messages", "/v1/responses")
        )
        monkeypatch.setattr(ReferenceModelOps, "embed", fail)
        served.http.post("/v1/completions", json={"model": "tiny", "prompt": "#" * 200})  # no graph has this size
        with pytest.raises(openai.APIError, match="the card fell out"):
            list(stream)
        last, failed = events_of(anthropic_stream)[-1], events_of(responses_stream)[-1]
        assert (last["type"], failed["type"]) == ("error", "response.failed")
        assert "the card fell out" in last["error"]["message"] == failed["response"]["error"]["message"]
        status, message = error_of(served.http.get("/health"))
        assert status == 503 and "the card fell out" in message


def test_the_command_binds_loopback_sums_itself_up_and_drains_quietly_on_sigterm(tiny_chat):
    flags = "--server-port 0 --served-model-name tiny small --api-keys a,b -tp 1 --device cpu --max-model-len 512"
    command = [sys.executable, "-m", "tmcy", "serve", "api_server", tiny_chat.path, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.fullmatch(r"tmcy: serving tiny at (http://127\.0\.0\.1:\d+/v1)\n", process.stderr.readline())[1]
            client = openai.OpenAI(base_url=url, api_key="b", max_retries=0)
            stream = client.completions.create(
                model="tiny", prompt="a", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
            )
            assert [model.id for model in client.models.list()] == ["tiny", "small"]
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as half_sent:
                half_sent.sendall(raw_post("/v1/completions", ENDLESS_STREAM, "a")[:-5])
                client.models.list()
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].choices[0].finish_reason == "length"
                assert process.wait(120) == 0
            summary = [line for line in process.stderr if "tokens/s" not in line]
            assert [line.split()[1] for line in summary] == ["model:", "memory:", "cache:", "parsers:"]
            assert "at most 512 tokens in a sequence" in summary[2]
            with pytest.raises(httpx.ConnectError):
                httpx.get(f"{url}/models", trust_env=False)
        finally:
            process.kill()


def test_what_outlasts_the_drain_is_closed_without_a_traceback(pipe, caplog):
    with socket.socket() as connection, serving(pipe) as served:
        connection.connect(served.address)
        connection.sendall(raw_post("/v1/completions", ENDLESS_STREAM | {"n": 64}))
        connection.recv(1)
    assert caplog.messages == ["closing 1 connections whose requests have not ended"]
    tokens_until_idle(pipe.engine)


def test_replicas_share_the_requests_and_their_metrics_add_up(tiny_chat):
    with open_pipeline(tiny_chat, dp=2) as pipe, serving(pipe) as served:
        assert len({choice.text for choice in served.complete(n=6, temperature=0).choices}) == 1
        replicas = [pipe.engine.get_schedule_metrics(index) for index in (0, 1)]
        assert all(replica.generated_tokens for replica in replicas)
        assert f"tmcy_total_blocks {2.0 * replicas[0].total_blocks}" in served.http.get("/metrics").text
