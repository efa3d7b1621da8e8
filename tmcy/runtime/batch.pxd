cimport cython
from libc.stdint cimport int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from tmcy.runtime.phase cimport Phase
from tmcy.runtime.records cimport DraftTally, Row, Sequence, ScheduledStep


@cython.final
cdef class PersistentBatch:
    cdef readonly tuple phases
    cdef vector[Sequence] sequences  # by slot
    cdef vector[int] order, vacant
    cdef deque[void*] in_flight  # phases, oldest first
    cdef int64_t steps_submitted, steps_read
    cdef vector[int] just_ended, leaving
    cdef vector[int64_t] advanced  # tickets of watched requests with new tokens
    cdef int64_t admitted, generated_tokens, draft_tokens, accepted_tokens
    cdef DraftTally tally

    cdef void clear_step(self, ScheduledStep* step) noexcept nogil
    cdef int add_row(self, ScheduledStep* step, int slot, int count, int samples) except -1 nogil
    cdef void withdraw_sample(self, Row* row) noexcept nogil
    cdef int submit(self, Phase phase) except -1 nogil
    cdef int c_update(self) except -1 nogil
    cdef int accept(self, Phase phase, const Row* row) except -1 nogil
    cdef void count_drafts(self, Sequence* sequence, int drafts, int kept) noexcept nogil
    cdef int c_end(self, int slot, int ending) except -1 nogil
    cdef int c_retire(self) except -1 nogil
