from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from tmcy.runtime.records cimport BLOCK_TOKENS, Chain


cdef struct Entry:
    int64_t space
    int64_t parent
    uint64_t digest
    int32_t keys[BLOCK_TOKENS]


cdef class PrefixIndex:
    cdef Entry* entries
    # By block; 0 for one that is not in the index. Every release reads this, so it is kept apart from
    # `entries`, whose pages may never have been touched.
    cdef vector[int64_t] identities
    cdef unordered_map[uint64_t, int] blocks
    cdef int64_t last_identity
    cdef uint64_t digest_mask

    cdef int follow(self, Chain* chain, const int32_t* keys) noexcept nogil
    cdef int extend(self, Chain* chain, const int32_t* keys, int block) except -1 nogil
    cdef void remove(self, int block) noexcept nogil
    cdef uint64_t digest(self, const Chain* chain, const int32_t* keys) noexcept nogil
