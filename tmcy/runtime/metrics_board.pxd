from libc.stdint cimport int64_t

from tmcy.runtime.sync cimport Monitor


# tmcy.engine.frontend.metrics.ScheduleMetrics describes the fields.
cdef struct Figures:
    int64_t admitted_seqs, slotted_seqs, active_seqs, free_slots
    int64_t total_blocks, active_blocks, cached_blocks, free_blocks
    int64_t prompt_tokens, prefix_hit_tokens, generated_tokens, preemptions, partial_prefills
    int64_t draft_tokens, accepted_tokens
    int64_t steps, overlapped_steps, graph_replays, graph_captures, steady_steps, steady_host_ns, host_ns


cdef class MetricsBoard:
    cdef Figures current, published
    cdef Monitor guard

    cdef void publish(self) noexcept nogil
