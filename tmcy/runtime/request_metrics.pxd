from tmcy.runtime.sync cimport Atomic


cdef class RequestMetrics:
    cdef Atomic enqueued, scheduled, first_token, finished, cached, preempted
