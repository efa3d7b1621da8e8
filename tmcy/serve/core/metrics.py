"""What /metrics reports."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from tmcy.pipeline import Response
from tmcy.turbomind import TurboMind

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300)
_TOKEN_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)

_SCHEDULE = {
    "active_seqs": "Sequences that are running",
    "waiting_seqs": "Sequences that are waiting for the engine",
    "total_blocks": "Blocks in the KV cache",
    "active_blocks": "Blocks held by running sequences",
    "cached_blocks": "Blocks kept for their prefix",
    "free_blocks": "Blocks that hold nothing",
    "draft_tokens": "Draft tokens verified so far",
    "accepted_tokens": "Draft tokens that became output",
}


class Metrics:
    def __init__(self, engine: TurboMind) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        self._answers = Counter("tmcy_answers", "Finished answers", ["finish_reason"], registry=registry)
        self._errors = Counter("tmcy_errors", "Requests that got an error", ["status"], registry=registry)
        self._refusals = Counter("tmcy_refusals", "The same requests, by the error's code", ["code"], registry=registry)
        self._tokens = Counter("tmcy_tokens", "Tokens of finished answers", ["kind"], registry=registry)
        self.first_token = Histogram(
            "tmcy_first_token_seconds", "From arrival to a stream's first piece", buckets=_SECONDS, registry=registry
        )
        self.inter_token = InterTokenHistogram()
        registry.register(self.inter_token)
        self._latency = Histogram(
            "tmcy_answer_seconds", "From arrival to an answer's end", buckets=_SECONDS, registry=registry
        )
        self._queue = Gauge("tmcy_queued_answers", "Answers that are running or waiting", registry=registry)
        self._version = Gauge("tmcy_weight_version", "0 for the checkpoint's weights", registry=registry)
        self._schedule = {
            name: Gauge(f"tmcy_{name}", meaning, registry=registry)
            for name, meaning in _SCHEDULE.items()
            if engine.config.enable_metrics
        }

    def stopwatch(self, arrival: float, in_pieces: bool) -> Stopwatch:
        return Stopwatch(self, arrival, in_pieces)

    def finished(self, last: Response, seconds: float) -> None:
        self._answers.labels(last.finish_reason).inc()
        if last.finish_reason != "error":
            self._latency.observe(seconds)
            self._tokens.labels("prompt").inc(last.input_token_len)
            self._tokens.labels("cached").inc(last.cached_tokens)
            self._tokens.labels("generated").inc(last.generate_token_len)

    def refused(self, status: int, code: str) -> None:
        self._errors.labels(status).inc()
        self._refusals.labels(code).inc()

    def schedule(self, *names: str) -> dict[str, int]:
        """These fields of `ScheduleMetrics`, summed over the replicas. Empty if the engine keeps no metrics."""
        config = self._engine.config
        replicas = [self._engine.get_schedule_metrics(index) for index in config.local_leaders]
        return {name: sum(getattr(each, name) for each in replicas) for name in names if config.enable_metrics}

    def report(self, queued_answers: int) -> bytes:
        self._queue.set(queued_answers)
        self._version.set(self._engine.weight_version)
        for name, value in self.schedule(*_SCHEDULE).items():
            self._schedule[name].set(value)
        return generate_latest(self._registry)


class InterTokenHistogram(Collector):
    """Unlike the library's histogram, it takes many observations in one call, and no lock: it runs once a token."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_TOKEN_SECONDS) + 1)
        self._seconds = 0.0

    def observe(self, seconds: float, tokens: int) -> None:
        """`tokens` came in `seconds`. Each counts with the mean."""
        self._counts[bisect_left(_TOKEN_SECONDS, seconds / tokens)] += tokens
        self._seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = list(zip([*map(str, _TOKEN_SECONDS), "+Inf"], accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(
            "tmcy_inter_token_seconds", "From one token of an answer to the next", buckets, self._seconds
        )


class Stopwatch:
    """Times the answers of one request."""

    def __init__(self, metrics: Metrics, arrival: float, in_pieces: bool) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._in_pieces = in_pieces
        self._latest: dict[Hashable, float] = {}  # when each answer last had a token

    def note(self, answer: Hashable, piece: Response) -> None:
        metrics, now, tokens = self._metrics, time.perf_counter(), len(piece.token_ids)
        if self._in_pieces and tokens:
            if answer in self._latest:
                metrics.inter_token.observe(now - self._latest[answer], tokens)
            elif not self._latest:
                metrics.first_token.observe(now - self._arrival)
            self._latest[answer] = now
        elif tokens > 1 and (times := piece.metrics) is not None:  # a whole answer, which only the engine has timed
            metrics.inter_token.observe((times.finish_time - times.first_token_time) / 1e6, tokens - 1)
        if piece.finish_reason is not None:
            metrics.finished(piece, now - self._arrival)
