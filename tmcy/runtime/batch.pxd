cimport cython
from libc.stdint cimport int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from tmcy.runtime.phase cimport Phase
from tmcy.runtime.records cimport DraftTally, Row, Sequence, ScheduledStep
from tmcy.runtime.vectors cimport appended


@cython.final
cdef class PersistentBatch:
    cdef readonly tuple phases
    cdef vector[Sequence] sequences  # by slot
    cdef vector[int] order, vacant
    cdef deque[void*] in_flight  # phases, oldest first
    cdef int64_t steps_submitted, steps_read
    cdef vector[int] just_ended, leaving
    cdef int ended  # sequences in `order` that have an ending
    cdef vector[int64_t] advanced  # tickets of watched requests with new tokens
    cdef int64_t admitted, generated_tokens, draft_tokens, accepted_tokens
    cdef DraftTally tally

    cdef void clear_step(self, ScheduledStep* step) noexcept nogil
    cdef void withdraw_sample(self, Row* row) noexcept nogil
    cdef int submit(self, Phase phase) except -1 nogil
    cdef int c_update(self) except -1 nogil
    cdef inline int accept(self, Phase phase, const Row* row) except -1 nogil
    cdef void count_drafts(self, Sequence* sequence, int drafts, int kept) noexcept nogil
    cdef int c_end(self, int slot, int ending) except -1 nogil
    cdef int c_retire(self) except -1 nogil

    cdef inline int add_row(self, ScheduledStep* step, int slot, int count, int samples) except -1 nogil:
        """Schedule a sequence's next `count` positions, and a sample after each of the last `samples`."""
        cdef Sequence* sequence = &self.sequences[slot]
        cdef int position = sequence.computed
        cdef Row* row = appended(step.rows)
        row[0] = Row(
            slot=slot, token=step.tokens, count=count, position=position, follows=sequence.pending > 0,
            rope_length=sequence.rope_length, sample=step.samples, samples=samples,
            logprobs_at=step.logprob_entries, table=0, first_item=0, items=0,
        )
        step.tokens += count
        step.samples += samples
        step.longest_hit = max(step.longest_hit, sequence.matched)
        if not sequence.plain:
            note_extras(step, sequence, row)
        sequence.computed += count
        sequence.pending += samples
        sequence.rows_in_flight += 1
        sequence.last_step = self.steps_submitted
        return 0


cdef inline void note_extras(ScheduledStep* step, const Sequence* sequence, const Row* row) noexcept nogil:
    """Add to a step what a row wants beyond its tokens."""
    cdef int end = row.position + row.count
    step.has_eager_rows |= row.position < sequence.eager_until
    step.has_adapters |= sequence.salt.adapter != 0
    step.has_outputs |= max(row.position, sequence.outputs_from) < min(end, sequence.outputs_until)
    if row.samples:
        step.logprob_entries += row.samples * sequence.logprobs
        step.processed |= sequence.processed
        step.guided |= sequence.guided
