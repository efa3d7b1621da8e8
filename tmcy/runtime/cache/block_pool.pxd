from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from tmcy.runtime.cache.prefix_tree cimport PrefixTree


cdef class BlockPool:
    cdef readonly int total, active, cached
    cdef readonly PrefixTree tree
    cdef vector[int] holders, free, older, newer

    cdef int available(self) noexcept nogil
    cdef int allocate(self) noexcept nogil
    cdef void hold(self, int block) noexcept nogil
    cdef void release(self, int block) noexcept nogil
    cdef void uncache(self, int block) noexcept nogil
    cdef void forget(self, int64_t salt) noexcept nogil
    cdef void unlink(self, int block) noexcept nogil
