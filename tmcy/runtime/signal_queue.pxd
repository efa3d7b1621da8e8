from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from tmcy.runtime.sync cimport Monitor


cdef class SignalQueue:
    cdef Monitor guard
    cdef vector[int64_t] advanced, ended
    cdef bint closed

    cdef void post(self, vector[int64_t]& advanced, vector[int64_t]& ended) noexcept nogil
