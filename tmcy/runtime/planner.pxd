from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from tmcy.runtime.batch_table cimport BatchTable
from tmcy.runtime.records cimport Shape, Step


# Where each array of a StepPlan starts, in int32s. `tokens` comes first.
cdef struct Layout:
    size_t decode_work
    size_t prefill_work
    size_t samples
    size_t blocks


cdef struct Work:
    int weight
    int token
    int position
    int table
    int size  # a decoding sequence's splits, or a tile's tokens


cdef class Planner:
    cdef BatchTable table
    cdef int max_tokens, max_rows, max_graph_tokens, split_items, split_min_blocks
    cdef readonly size_t capacity
    cdef vector[Work] decodes, tiles
    cdef vector[int] order, places

    cdef int64_t pack(self, Step* step, int32_t* plan) except -1 nogil
    cdef int divide(self, Step* step) except -1 nogil
    cdef Shape bucket(self, Step* step) noexcept nogil
    cdef int write_work(self, Shape shape, int32_t* decode_work, int32_t* prefill_work) except -1 nogil
    cdef int rank(self, vector[Work]& items) except -1 nogil
