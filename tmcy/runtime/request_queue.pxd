from libc.stdint cimport int64_t
from libcpp.map cimport map
from libcpp.pair cimport pair

from tmcy.runtime.sync cimport Atomic, Monitor


ctypedef pair[int64_t, int64_t] Place  # (priority, ticket)


cdef class RequestQueue:
    cdef readonly size_t capacity
    cdef Monitor guard
    cdef map[Place, size_t] ready, unready
    cdef int64_t accepted
    cdef bint held
    cdef Atomic available, interrupted

    cdef void wait(self) noexcept nogil
    cdef void unlock_changed(self) noexcept nogil
