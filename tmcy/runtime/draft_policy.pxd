from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from tmcy.runtime.records cimport MAX_DRAFTS, DraftTally


cdef class DraftPolicy:
    cdef readonly int max_drafts, lookahead
    cdef int max_samples, latest
    cdef bint adaptive
    cdef vector[double] verify_seconds
    cdef vector[vector[double]] draft_seconds
    cdef double context_seconds
    cdef double tried[MAX_DRAFTS]
    cdef double kept[MAX_DRAFTS]

    cdef int choose(self, DraftTally* tally, int rows, int64_t context) noexcept nogil
    cdef double seconds(self, int drafts, int rows, int64_t context) noexcept nogil
