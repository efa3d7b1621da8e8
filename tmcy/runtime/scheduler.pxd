cimport cython
from libc.stdint cimport int64_t

from tmcy.runtime.batch cimport PersistentBatch
from tmcy.runtime.cache.manager cimport CacheManager
from tmcy.runtime.draft_policy cimport DraftPolicy
from tmcy.runtime.metrics_board cimport MetricsBoard
from tmcy.runtime.records cimport Row, Sequence, ScheduledStep


@cython.final
cdef class Scheduler:
    cdef readonly PersistentBatch batch
    cdef readonly CacheManager cache
    cdef readonly MetricsBoard board
    cdef DraftPolicy policy
    cdef int prefill_budget, short_step
    cdef int streaming_tokens  # those of the latest step's streaming rows
    cdef int64_t prefilled, placed  # the prompt tokens ever scheduled, and the arrivals ever placed
    cdef int64_t context  # the positions that the latest step's rows held

    cdef int schedule(self, ScheduledStep* step) except -1 nogil
    cdef int withheld_budget(self) noexcept nogil
    cdef void place_arrivals(self) noexcept nogil
    cdef int reclaim(self) except -1 nogil
    cdef int postpone_sample(self, Row* row) except -1 nogil
    cdef void report(self) noexcept nogil
    cdef int start(self, ScheduledStep* step, Sequence* sequence, const Sequence* twin, int rank,
                   int budget) except -1 nogil
    cdef int recompute(self, Sequence* sequence) except -1 nogil
    cdef int chunk_size(self, const Sequence* sequence, int budget) noexcept nogil
    cdef int make_room(self, Sequence* sequence, int rank, int count, bint starting) except -1 nogil
    cdef int preempt(self, Sequence* sequence) except -1 nogil
    cdef inline int add_row(self, ScheduledStep* step, int slot, int count) except -1 nogil
