from libcpp.vector cimport vector

from tmcy.runtime.batch_table cimport BatchTable
from tmcy.runtime.block_pool cimport BlockPool
from tmcy.runtime.metrics_board cimport MetricsBoard
from tmcy.runtime.records cimport Sequence, Step


cdef class Scheduler:
    cdef readonly BatchTable table
    cdef readonly BlockPool pool
    cdef readonly MetricsBoard board
    cdef int prefill_budget
    cdef int active
    cdef vector[int] hits

    cdef int schedule(self, Step* step) except -1 nogil
    cdef int end(self, Sequence* sequence, int ending) except -1 nogil
    cdef void report(self) noexcept nogil
    cdef int start(self, Sequence* sequence) except -1 nogil
    cdef int grow(self, Sequence* sequence, int rank) except -1 nogil
    cdef int add_chunk(self, Step* step, int slot, int count) except -1 nogil
    cdef int share(self, Sequence* sequence) except -1 nogil
    cdef void drop_blocks(self, Sequence* sequence) noexcept nogil
