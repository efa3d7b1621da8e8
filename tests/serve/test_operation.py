"""Disconnects, sleep, failure, metrics and shutdown."""

import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.pipeline.support import eventually, open_pipeline, tokens_until_idle
from tests.serve.support import ENDLESS_STREAM, error_of, serving
from tmcy.backend.reference.model import ReferenceModelOps


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_request(served, stream):
    engine, body = served.pipe.engine, json.dumps(ENDLESS_STREAM | {"stream": stream})
    before = tokens_until_idle(engine)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: engine.get_schedule_metrics().active_seqs)
    assert tokens_until_idle(engine) - before < ENDLESS_STREAM["max_tokens"]
    eventually(lambda: "tmcy_queued_answers 0.0" in served.http.get("/metrics").text)


def test_metrics_count_answers_tokens_and_errors(pipe):
    with serving(pipe) as served:
        list(served.complete([3, 4, 5], max_tokens=4, n=2, stream=True, extra_body={"ignore_eos": True}))
        served.http.post("/v1/completions", json={"model": "tiny", "prompt": []})
        families = text_string_to_metric_families(served.http.get("/metrics").text)
    values = {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}
    assert values["tmcy_answers_total", "length"] == 2
    assert values["tmcy_tokens_total", "generated"] == 8
    assert values["tmcy_errors_total", "400"] == values["tmcy_first_token_seconds_count",] == 1
    assert values["tmcy_total_blocks",] == pipe.engine.get_schedule_metrics().total_blocks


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
        monkeypatch.setattr(ReferenceModelOps, "embed", fail)
        served.http.post("/v1/completions", json={"model": "tiny", "prompt": "a new prompt"})
        with pytest.raises(openai.APIError, match="the card fell out"):
            list(stream)
        status, message = error_of(served.http.get("/health"))
        assert status == 503 and "the card fell out" in message


def test_the_command_binds_loopback_and_drains_on_sigterm(tiny_chat):
    flags = "--server-port 0 --model-name tiny --api-keys a,b --tp 1 --device cpu --session-len 512"
    command = [sys.executable, "-m", "tmcy", "serve", "api_server", tiny_chat.path, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.fullmatch(r"tmcy: serving tiny at (http://127\.0\.0\.1:\d+/v1)\n", process.stderr.readline())[1]
            client = openai.OpenAI(base_url=url, api_key="b", max_retries=0)
            stream = client.completions.create(
                model="tiny", prompt="a", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
            )
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert (process.wait(120), process.stderr.read()) == (0, "")
            with pytest.raises(httpx.ConnectError):
                httpx.get(f"{url}/models", trust_env=False)
        finally:
            process.kill()


def test_replicas_share_the_requests_and_their_metrics_add_up(tiny_chat):
    with open_pipeline(tiny_chat, dp=2) as pipe, serving(pipe) as served:
        assert len({choice.text for choice in served.complete(n=6, temperature=0).choices}) == 1
        replicas = [pipe.engine.get_schedule_metrics(index) for index in (0, 1)]
        assert all(replica.generated_tokens for replica in replicas)
        assert f"tmcy_total_blocks {2.0 * replicas[0].total_blocks}" in served.http.get("/metrics").text
