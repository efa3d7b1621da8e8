from libcpp.vector cimport vector

from tmcy.runtime.cache.block_pool cimport BlockPool
from tmcy.runtime.cache.prefix_tree cimport PrefixTree
from tmcy.runtime.records cimport BlockCopy, Sequence


cdef class CacheManager:
    cdef readonly BlockPool pool
    cdef PrefixTree tree
    cdef tuple owned_groups
    cdef vector[void*] groups
    cdef readonly bint can_rewind
    cdef int running

    cdef int start(self, Sequence* sequence) except -1 nogil
    cdef int known_tokens(self, const Sequence* sequence) noexcept nogil
    cdef bint can_copy_last_block(self, const Sequence* sequence, const Sequence* twin) noexcept nogil
    cdef int copy_last_block(self, const Sequence* sequence, const Sequence* twin,
                             vector[BlockCopy]& copies) except -1 nogil
    cdef int fitting_chunk(self, const Sequence* sequence, int count) noexcept nogil
    cdef int missing(self, Sequence* sequence, int end) except -1 nogil
    cdef int reserve(self, Sequence* sequence, int end) except -1 nogil
    cdef int share_prefill(self, Sequence* sequence) except -1 nogil
    cdef int preempt(self, Sequence* sequence) except -1 nogil
    cdef int finish(self, Sequence* sequence, bint valid) except -1 nogil
    cdef void release(self, Sequence* sequence) noexcept nogil
    cdef int share(self, Sequence* sequence, bint paged_only) except -1 nogil
