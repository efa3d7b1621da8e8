"""`tmcy bench` counts rightly, against the library and against servers. Nothing here asserts a speed."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.pipeline.support import open_pipeline
from tests.serve.support import serving
from tmcy import GenerationConfig, Tokenizer
from tmcy.benchmark.http_client import Server
from tmcy.benchmark.load import Load, Request, Trace, run_load
from tmcy.benchmark.report import figures_of
from tmcy.benchmark.targets import server_target
from tmcy.benchmark.workloads import Workload, read_workloads

SMALL_JOB = ["--num-prompts", 4, "--input-len", 10, "--output-len", 6]


@pytest.fixture
def bench(tmcy, tmp_path):
    """Returns the command's result, and the rows of its JSON."""

    def run(*arguments):
        result, path = tmcy("bench", *arguments, "--json", tmp_path / "out.json"), tmp_path / "out.json"
        return result, json.loads(path.read_text())["results"] if path.exists() else None

    return run


@pytest.fixture
def other_server():
    """Answers as other servers do: HTTP/1.0, spaced JSON, CRLF, comments, and no list of models."""
    events = [
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        {"choices": [{"delta": {"reasoning_content": "a"}}]},
        {"choices": [{"delta": {"content": "b"}}]},
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}},
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                "".join(f": ping\r\n\r\ndata:{json.dumps(each)}\r\n\r\n" for each in server.events).encode()
            )

        def log_message(self, *message):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.events, server.bodies = f"http://127.0.0.1:{server.server_port}", events, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_figures_follow_from_the_times():
    traces = [
        Trace(10, [10.1, 10.2, 10.5], first_piece_tokens=2, prompt_tokens=30, cached_tokens=10, output_tokens=6),
        Trace(11, [11.3, 12.0], prompt_tokens=10, output_tokens=3),
        Trace(11, [11.1], error="it failed"),
    ]
    expected = {"failed": 1, "seconds": 2, "tokens_per_second": 4.5, "requests_per_second": 1, "cached_percent": 25}
    expected |= {"first_p50": 200, "first_p99": 298, "per_token_p50": 225, "gap_p50": 300, "answer_p50": 750}
    assert expected.items() <= figures_of(traces).items()


def test_arrivals_are_poisson_and_concurrency_is_kept():
    gaps = np.diff(Load(4).offsets(5000))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.05)
    assert Load().offsets(3) == [0, 0, 0]
    running, most = set(), []

    async def send(request, trace):
        running.add(request)
        most.append(len(running))
        await asyncio.sleep(0.001)
        running.remove(request)

    assert len(run_load(send, range(10), Load(concurrency=3))) == 10 and max(most) == 3


def test_each_group_of_a_job_has_a_prefix_of_its_own():
    rollout = read_workloads()["rollout"]
    prompts = rollout.prompts(np.random.default_rng(0), 50_000)
    assert (len(prompts), len(set(map(tuple, prompts))), len(prompts[0]), prompts[0]) == (256, 16, 2048, prompts[15])
    assert next(rollout.configs()).top_k == 0


def test_a_sweep_of_the_library_gives_a_table_json_and_a_chart(bench, tiny, model, tmp_path):
    flags = ["--jobs", "long", *SMALL_JOB, "--rates", 200, "inf", "--chart", tmp_path / "chart.svg"]
    (status, out, err), rows = bench(tiny.path, *model[1:], *flags)
    assert status == 0 and "long is skipped" in err
    assert [(row["rate"], row["prompt_tokens"], row["output_tokens"]) for row in rows] == [
        (200, 40, 24),
        (None, 40, 24),
    ]
    assert all(0 < row["first_p50"] <= row["first_p99"] <= 1000 * row["seconds"] + 0.1 for row in rows)
    assert [line.split()[:2] for line in out.splitlines()[-2:]] == [["custom", "200/s"], ["custom", "all"]]
    assert "200/s" in (tmp_path / "chart.svg").read_text()


def test_each_run_of_a_file_starts_with_an_empty_cache_and_failures_are_counted(bench, model, tmp_path):
    (tmp_path / "in.csv").write_text(f"prompt,max_tokens,ignore_eos\n{'#' * 150},3,TRUE\n{'#' * 900},3,TRUE\n")
    (status, _, err), rows = bench(*model, "-i", tmp_path / "in.csv", "--raw", "--concurrency", 1, 2)
    assert status == 1 and "session_len is 256" in err
    counts = [(row["prompt_tokens"], row["output_tokens"], row["cached_percent"], row["failed"]) for row in rows]
    assert counts == [(150, 3, 0, 1)] * 2


def test_our_own_server_is_measured_with_jobs_and_with_a_file(bench, tiny_chat, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"prompt": "Hello", "max_tokens": 5, "ignore_eos": true, "top_k": 3, "seed": 1}'
    )
    with open_pipeline(tiny_chat) as pipe, serving(pipe, api_keys=["key"]) as served:
        assert "HTTP 401" in bench("tiny", "--url", served.url, *SMALL_JOB)[0].err
        server = ["tiny", "--url", f"{served.url}/v1/", "--api-key", "key"]
        result, (job,) = bench(*server, "--jobs", "long", *SMALL_JOB)
        _, (chat,) = bench(*server, "-i", tmp_path / "in.jsonl")
        prompt_tokens = pipe("Hello", GenerationConfig(max_new_tokens=1)).input_token_len
    assert (job["output_tokens"], job["failed"]) == (24, 0) and "long is skipped" in result.err
    assert (chat["prompt_tokens"], chat["output_tokens"]) == (prompt_tokens, 5)


def test_another_servers_streams_are_read_and_it_gets_only_what_is_asked(bench, other_server):
    flags = ["--url", other_server.url, "--chat", "--extra-body", '{"ignore_eos": null, "user": "u"}']
    _, (row,) = bench("m", *flags, *SMALL_JOB)
    assert (row["prompt_tokens"], row["output_tokens"], row["failed"]) == (28, 12, 0)
    fields = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options", "user"}
    assert other_server.bodies[-1].keys() == fields
    with Server(other_server.url, "m").sender() as send:
        assert len(run_load(send, [Request("a", GenerationConfig())], Load())[0].pieces) == 3  # the role is none


@pytest.mark.parametrize(("kept", "complaint"), [(3, "ended before the answer"), (4, "does not report usage")])
def test_a_stream_that_lacks_its_end_gives_no_figures(bench, other_server, kept, complaint):
    del other_server.events[kept:]
    (status, _, err), rows = bench("m", "--url", other_server.url, *SMALL_JOB)
    assert (status, rows) == (1, None) and complaint in err


def test_a_servers_prompts_have_the_lengths_of_the_job_in_a_real_vocabulary(smollm2, other_server):
    with server_target(Server(other_server.url, "m"), chat=False) as target:
        (request,) = target.draw(Workload([[2000, 1]]))
    assert len(Tokenizer(smollm2).encode(request.prompt)) == 2000


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--rates", 0], "invalid positive_number"),
        (["--temperature", 1], "go with --input"),
        (["--chart", "chart.txt"], "must end in"),
        (["--url", "nowhere"], "must be like"),
        (["--json", __file__], "holds something other"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(tmcy, tmp_path, flags, complaint):
    status, _, err = tmcy("bench", tmp_path / "no model", *flags)
    assert status and complaint in err
