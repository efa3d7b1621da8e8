from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from tmcy.runtime.prefix_index cimport PrefixIndex


cdef class BlockPool:
    cdef readonly int total, active, cached
    cdef PrefixIndex index
    cdef vector[int] holders, free, older, newer

    cdef int available(self) noexcept nogil
    cdef int allocate(self) noexcept nogil
    cdef void hold(self, int block) noexcept nogil
    cdef void release(self, int block) noexcept nogil
    cdef void c_forget(self, int64_t space) noexcept nogil
    cdef void evict(self, int block) noexcept nogil
    cdef void unlink(self, int block) noexcept nogil
