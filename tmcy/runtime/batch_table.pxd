from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from tmcy.runtime.records cimport Sequence


cdef class BatchTable:
    cdef vector[Sequence] sequences
    cdef vector[int] order, vacant
    cdef int64_t admitted
    cdef int64_t next_step

    cdef void remove(self, vector[int]& slots) noexcept nogil
