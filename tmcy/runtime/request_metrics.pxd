from tmcy.runtime.sync cimport Atomic


cdef class RequestMetrics:
    cdef Atomic enqueued, scheduled, first_token, finished, cached, preempted, drafted, accepted

    cdef void count_drafts(self, int drafted, int accepted) noexcept nogil
