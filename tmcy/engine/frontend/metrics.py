"""The engine's figures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduleMetrics:
    """One snapshot, taken between two steps. From `prompt_tokens` on, the fields are running totals.

    Attributes:
        total_seqs: `active_seqs + waiting_seqs`.
        active_seqs: requests that hold blocks.
        waiting_seqs: all the others: queued, preempted, leaving, and `idle_sessions`.
        free_slots: out of `max_batch_size`.
        total_blocks: active (held by requests) + cached (kept for reuse) + free. A block holds 64 tokens
            of one cache group, which is all the layers unless they differ in kind.
        prompt_tokens: in the requests that have started, sessions' histories included.
        prefix_hit_tokens: those of them that were found in the cache.
        partial_prefills: chunks that ended before their prompt did.
        overlapped_steps: steps submitted before the previous one was read.
        steady_steps: decode steps in which the loop never called Python.
        host_seconds: the engine thread's time on steps, without its waits for the device.
        steady_host_seconds: the part of that spent on steady steps.
        draft_tokens, accepted_tokens: the drafts that were verified, and those of them that became output.
    """

    total_seqs: int
    active_seqs: int
    waiting_seqs: int
    idle_sessions: int
    free_slots: int
    total_blocks: int
    active_blocks: int
    cached_blocks: int
    free_blocks: int
    prompt_tokens: int
    prefix_hit_tokens: int
    generated_tokens: int
    preemptions: int
    partial_prefills: int
    steps: int
    overlapped_steps: int
    graph_replays: int
    graph_captures: int
    steady_steps: int
    host_seconds: float
    steady_host_seconds: float
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def cache_usage(self) -> float:
        return self.active_blocks / self.total_blocks

    @property
    def prefix_cache_hit_rate(self) -> float:
        return self.prefix_hit_tokens / max(1, self.prompt_tokens)

    @staticmethod
    def of(figures: dict[str, int], *, arrivals: int, idle_sessions: int) -> ScheduleMetrics:
        """From a `MetricsBoard`'s figures and the queue's `arrivals`, read after them."""
        total = arrivals - figures.pop("admitted_seqs") + figures.pop("slotted_seqs") + idle_sessions
        return ScheduleMetrics(
            total_seqs=total,
            waiting_seqs=total - figures["active_seqs"],
            idle_sessions=idle_sessions,
            host_seconds=figures.pop("host_ns") / 1e9,
            steady_host_seconds=figures.pop("steady_host_ns") / 1e9,
            **figures,
        )
