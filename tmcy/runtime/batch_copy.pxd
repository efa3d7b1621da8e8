from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from tmcy.runtime.driver cimport Driver


cdef struct Transfer:
    uintptr_t target
    uintptr_t source
    size_t nbytes


cdef class BatchCopy:
    cdef Driver driver
    cdef vector[Transfer] transfers
    cdef unsigned char[::1] staging
    cdef size_t capacity, staged

    cdef int c_add(self, uintptr_t target, uintptr_t source, size_t nbytes) except -1 nogil
    cdef int c_run(self, uintptr_t stream) except -1 nogil
    cdef void c_recycle(self) noexcept nogil
