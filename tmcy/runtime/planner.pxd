cimport cython
from libc.stdint cimport int32_t, uintptr_t
from libcpp.vector cimport vector

from tmcy.runtime.batch cimport PersistentBatch
from tmcy.runtime.phase cimport Phase
from tmcy.runtime.records cimport DecodeWork, PrefillWork, RecurrentWork, Row, ScheduledStep, Shape
from tmcy.runtime.shared_prefixes cimport SharedPrefixFinder


# Where each array of a plan starts, in bytes. The device writes the first two, and the host the others.
cdef struct PlanOffsets:
    size_t tokens, samples, rows, decode_work, prefill_work
    size_t shared_work, shared_members, shared_prefixes, recurrent_work, block_tables


# A row's decode attention, or one tile of its prefill attention.
cdef struct AttentionTask:
    int weight
    int row
    int offset  # a tile's first token in its row


@cython.final
cdef class Planner:
    cdef PersistentBatch batch
    cdef SharedPrefixFinder sharing
    cdef int max_tokens, max_rows, max_samples, max_graph_tokens, split_items, split_min_blocks, seen_blocks
    cdef int last_tokens
    cdef size_t repeats  # the steps in a row that have had as many tokens as the one before
    cdef size_t table_bytes
    cdef vector[int] recurrent, paged  # the cache groups of each kind
    cdef readonly size_t nbytes
    cdef list mirrors
    cdef vector[uintptr_t] host, host_address, device_address  # by phase
    cdef vector[AttentionTask] decodes, tiles
    cdef vector[int] order, places

    cdef int pack(self, Phase phase) except -1 nogil
    cdef int divide(self, ScheduledStep* step) except -1 nogil
    cdef Shape bucket(self, Shape exact) noexcept nogil
    cdef Shape bucket_below(self, Shape shape) noexcept nogil
    cdef int write_decode_work(self, ScheduledStep* step, DecodeWork* items) except -1 nogil
    cdef int write_prefill_work(self, ScheduledStep* step, PrefillWork* items) except -1 nogil
    cdef void write_recurrent_work(self, ScheduledStep* step, RecurrentWork* items, int32_t* tables) noexcept nogil
    cdef void write_rows(self, ScheduledStep* step, Row* rows) noexcept nogil
    cdef size_t write_tables(self, ScheduledStep* step, int group, int32_t* tables) noexcept nogil
    cdef inline int table_entries(self, const ScheduledStep* step, const Row* row) noexcept nogil
    cdef int rank(self, vector[AttentionTask]& tasks) except -1 nogil
