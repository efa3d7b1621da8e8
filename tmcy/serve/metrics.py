"""What /metrics reports. Nothing here runs once a token."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tmcy.pipeline import Response
from tmcy.turbomind import TurboMind

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300)

_SCHEDULE = {
    "active_seqs": "Sequences that are running",
    "waiting_seqs": "Sequences that are waiting for the engine",
    "total_blocks": "Blocks in the KV cache",
    "active_blocks": "Blocks held by running sequences",
    "cached_blocks": "Blocks kept for their prefix",
    "free_blocks": "Blocks that hold nothing",
}


class Metrics:
    def __init__(self, engine: TurboMind) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        self._answers = Counter("tmcy_answers", "Finished answers", ["finish_reason"], registry=registry)
        self._errors = Counter("tmcy_errors", "Completions answered with an error", ["status"], registry=registry)
        self._tokens = Counter("tmcy_tokens", "Tokens of finished answers", ["kind"], registry=registry)
        self._first_token = Histogram(
            "tmcy_first_token_seconds", "From arrival to a stream's first piece", buckets=_SECONDS, registry=registry
        )
        self._latency = Histogram(
            "tmcy_answer_seconds", "From arrival to an answer's end", buckets=_SECONDS, registry=registry
        )
        self._queue = Gauge("tmcy_queued_answers", "Answers admitted and not yet sent", registry=registry)
        self._schedule = {
            name: Gauge(f"tmcy_{name}", meaning, registry=registry)
            for name, meaning in _SCHEDULE.items()
            if engine.config.enable_metrics
        }

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def finished(self, last: Response, seconds: float) -> None:
        self._answers.labels(last.finish_reason).inc()
        if last.finish_reason != "error":
            self._latency.observe(seconds)
            self._tokens.labels("prompt").inc(last.input_token_len)
            self._tokens.labels("cached").inc(last.cached_tokens)
            self._tokens.labels("generated").inc(last.generate_token_len)

    def refused(self, status: int) -> None:
        self._errors.labels(status).inc()

    def report(self, queued_answers: int) -> bytes:
        self._queue.set(queued_answers)
        replicas = [self._engine.get_schedule_metrics(index) for index in self._engine.config.local_leaders]
        for name, gauge in self._schedule.items():
            gauge.set(sum(getattr(replica, name) for replica in replicas))
        return generate_latest(self._registry)
