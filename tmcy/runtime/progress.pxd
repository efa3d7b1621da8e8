cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from tmcy.runtime.records cimport Logprob
from tmcy.runtime.request_metrics cimport RequestMetrics
from tmcy.runtime.sync cimport Atomic, Monitor


# The first six are tmcy.backend.layouts.Outcome.
cpdef enum Ending:
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    NOT_FINITE = 3
    NOTHING_ALLOWED = 4
    DISCARDED = 5  # of a sampled token only
    CANCELLED = 6
    FAILED = 7


@cython.final
cdef class Progress:
    cdef readonly int64_t ticket
    cdef readonly RequestMetrics metrics
    cdef Atomic ended, interruption, watched, reached, count
    cdef vector[int32_t] ids  # its first `count` are the tokens
    cdef vector[Logprob] entries
    cdef Monitor guard  # held to read these two, and to change their sizes
    cdef size_t width

    cdef int grow(self, size_t count, const Logprob* entries, int width) except -1 nogil
    cdef void reach(self, int position) noexcept nogil
    cdef bint c_end(self, int ending) noexcept nogil

    cdef inline int append(self, int32_t token, const Logprob* entries, int width) except -1 nogil:
        """Add a token and its `width` logprob entries. Most tokens take no lock, which would double their cost."""
        cdef size_t count = self.count.load()
        if width or count == self.ids.size():
            self.grow(count, entries, width)
        self.ids[count] = token
        self.count.store(count + 1)
        return 0


cdef int64_t interruptions() noexcept nogil
