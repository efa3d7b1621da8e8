import json

import pytest

from bench import hostile, serve
from bench.timing import Timing
from tmcy.benchmark.load import Trace
from tmcy.benchmark.workloads import Workload


def test_a_job_is_streamed_to_other_processes_and_recorded(tiny_chat, tmp_path):
    jobs = {"mixed": {"sampling": {"temperature": 0.7, "top_k": 40}, "requests": [[9, 12], [20, 10], [5, 30]]}}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    engine = json.dumps({"session_len": 128, "max_batch_size": 4, "cache_max_entry_count": 8})
    options = {"device": "cpu", "clients": 2, "engine": engine, "workloads": tmp_path / "jobs.json", "out": tmp_path}
    serve.main([str(tiny_chat.path), *(f"--{name}={value}" for name, value in options.items())])
    figures = json.loads((tmp_path / f"serve-{tiny_chat.path.name}.json").read_text())["figures"]["mixed"]
    assert 0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["p99"] <= 1000 * figures["http"]["seconds"]


def test_the_figures_follow_from_the_arrival_times():
    traces = [Trace(10, [10.1, 10.2, 10.4], 1, 1, 0, 4), Trace(10, [10.3, 12.0], 1, 1, 0, 6)]
    figures = serve.summarise(Timing([1.8]), [traces], Workload([[1, 4], [1, 6]]))
    assert (figures["share_of_library"], figures["http"]["tokens_per_second"], figures["tokens_per_event"]) == (
        0.9,
        5,
        2,
    )
    assert (figures["first_token_ms"]["p50"], figures["between_events_ms"]["p50"]) == pytest.approx((200, 200))


def test_a_hostile_request_is_measured_beside_a_stream(tmp_path):
    hostile.main(["--device=cpu", "--only", "one-bad-id", "--quiet-seconds=0.1", f"--out={tmp_path}"])
    figures = json.loads((tmp_path / "hostile-tiny.json").read_text())["figures"]
    assert figures["one-bad-id"]["statuses"] == [400]
    assert all(case["worst_gap_s"] > 0 and case["worst_health_s"] > 0 for case in figures.values())
