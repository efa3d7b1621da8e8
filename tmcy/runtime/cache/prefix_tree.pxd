from libc.stdint cimport int32_t, uint64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from tmcy.runtime.records cimport BLOCK_TOKENS, Salt


cdef enum:
    NONE = -1  # no node, or no block


cdef struct TreeNode:
    Salt salt
    int parent
    int references  # its children, its blocks, and the sequences whose path ends here
    int next  # in its hash bucket, or among the unused nodes
    unsigned bucket
    int32_t keys[BLOCK_TOKENS]


cdef class PrefixTree:
    cdef int groups
    cdef deque[TreeNode] nodes  # growing never moves them, which would stall a step
    cdef int unused
    cdef vector[int32_t] buckets
    cdef uint64_t bucket_mask
    cdef deque[int32_t] blocks  # by node and group
    cdef vector[int32_t] places  # by block: its index in `blocks`, or NONE

    cdef int find(self, Salt salt, int parent, const int32_t* keys) noexcept nogil
    cdef int find_in(self, unsigned bucket, Salt salt, int parent, const int32_t* keys) noexcept nogil
    cdef int descend(self, Salt salt, int parent, const int32_t* keys) except -1 nogil
    cdef void hold(self, int node) noexcept nogil
    cdef void release(self, int node) noexcept nogil
    cdef int block_at(self, int node, int group) noexcept nogil
    cdef int node_of(self, int block) noexcept nogil
    cdef void attach(self, int node, int group, int block) noexcept nogil
    cdef void detach(self, int block) noexcept nogil
    cdef unsigned bucket_of(self, Salt salt, int parent, const int32_t* keys) noexcept nogil
