from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from tmcy.runtime.request_metrics cimport RequestMetrics
from tmcy.runtime.sync cimport Atomic, Monitor


# The first five are tmcy.backend.layouts.Outcome.
cpdef enum Ending:
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    NOT_FINITE = 3
    NOTHING_ALLOWED = 4
    CANCELLED = 5
    FAILED = 6


cdef class Progress:
    cdef readonly int64_t ticket
    cdef readonly RequestMetrics metrics
    cdef Atomic ended, interruption, watched, reached, count
    cdef vector[int32_t] drawn  # its first `count` are the tokens
    cdef vector[int32_t] entries
    cdef Monitor guard  # held to read these two, and to change their sizes
    cdef size_t width

    cdef int append(self, int32_t token, const int32_t* entries, int width) except -1 nogil
    cdef bint c_end(self, int ending) noexcept nogil
    cdef vector[int32_t] tail(self, vector[int32_t]& values, size_t start, size_t end) except *
