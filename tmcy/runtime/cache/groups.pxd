from tmcy.runtime.cache.block_pool cimport BlockPool
from tmcy.runtime.records cimport Sequence


cdef class CacheGroup:
    cdef BlockPool pool
    cdef int index
    cdef bint paged  # it has a cell for each position, which a prefill writes before anyone in its step reads

    cdef int first_needed(self, int position) noexcept nogil
    cdef int c_peak(self, int length, int chunk) noexcept nogil
    cdef int entries(self, const Sequence* sequence, int end) noexcept nogil
    cdef bint keeps(self, const Sequence* sequence, int entry, int end) noexcept nogil

    cdef int match(self, const Sequence* sequence, int limit) noexcept nogil
    cdef int adopt(self, Sequence* sequence) except -1 nogil
    cdef int missing(self, const Sequence* sequence, int end) noexcept nogil
    cdef int reserve(self, Sequence* sequence, int end) except -1 nogil
    cdef void share(self, Sequence* sequence, int full) noexcept nogil
    cdef void trim(self, Sequence* sequence, int position) noexcept nogil
    cdef void release(self, Sequence* sequence, int entry) noexcept nogil
