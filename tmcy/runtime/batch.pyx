"""The requests that have a slot, and their steps in flight."""

cimport cython
from libc.stdint cimport int32_t

from tmcy.runtime.progress cimport DISCARDED, LENGTH, NOT_FINITE, Progress
from tmcy.runtime.records cimport PADDING, SampledToken, certain_end, upper_length

NEVER = 2**31 - 1, 0


@cython.final
cdef class PersistentBatch:
    """Generation's bookkeeping on the host: slots, a step's rows, and UPDATE.

    The step loop calls the C methods without the GIL. A Generation that runs alone calls the Python ones.

    A request keeps its slot through preemption, so its state on the device never moves. The device owns
    each slot's length. The host schedules for an upper bound, and learns the true length at UPDATE.
    `order` lists the slots in use by priority, and then oldest first until the scheduler moves one.
    """

    def __cinit__(self, int slots, phases):
        cdef int slot
        self.phases = tuple([<Phase?>phase for phase in phases])
        self.sequences.resize(slots)
        for slot in reversed(range(slots)):
            self.vacant.push_back(slot)

    @property
    def vacancies(self):
        return self.vacant.size()

    def add(self, spec, Progress progress not None):
        """Give a `RequestSpec` a slot, and return it. The next step counts as using the slot."""
        cdef const int32_t[::1] keys = spec.cache_keys
        sampling, salt = spec.sampling, spec.salt
        if self.vacant.empty():
            raise IndexError("every slot is taken")
        if not 0 < keys.shape[0] <= sampling.max_length:
            raise ValueError(f"a prompt must have 1 to {sampling.max_length} tokens, not {keys.shape[0]}")
        cdef int slot = self.vacant.back()
        cdef Sequence* sequence = &self.sequences[slot]
        sequence.progress = <void*>progress
        sequence.keys.assign(&keys[0], &keys[0] + keys.shape[0])
        sequence.prompt_length, sequence.max_length = keys.shape[0], sampling.max_length
        sequence.priority, sequence.rope_length = spec.priority, keys.shape[0]
        sequence.recompute_past, sequence.later_variant = spec.recompute or NEVER
        sequence.logprobs, sequence.processed = sampling.logprob_entries, sampling.processed
        sequence.guided = sampling.guided
        sequence.eager_until = spec.eager_until
        sequence.outputs_from, sequence.outputs_until = spec.output_ranges.bounds or NEVER
        sequence.salt.id, sequence.salt.variant, sequence.salt.adapter = salt.id, salt.variant, salt.adapter
        sequence.plain = not (
            sequence.logprobs or sequence.processed or sequence.guided or sequence.salt.adapter
            or sequence.eager_until or sequence.outputs_until
        )
        sequence.transient, sequence.left_blocks = salt.transient, salt.resumed
        sequence.pending = sequence.computed = sequence.ending = 0
        sequence.drafts, sequence.due = 0, -1
        sequence.last_step = self.steps_submitted

        cdef size_t place = self.order.size()
        while place and self.sequences[self.order[place - 1]].priority > sequence.priority:
            place -= 1
        self.order.insert(self.order.begin() + place, slot)
        self.vacant.pop_back()
        self.admitted += 1
        return slot

    def setup(self, Phase phase not None, slots):
        """Begin a step that samples a token for each slot, and return its `ROW` records as bytes.

        A slot of None, or one that may reach its length limit with the steps in flight, gets a padding row.
        """
        cdef ScheduledStep* step = &phase.step
        cdef Sequence* sequence
        self.clear_step(step)
        for slot in slots:
            sequence = <Sequence*>NULL if slot is None else &self.sequences[<int>slot]
            if sequence == NULL or sequence.ending or upper_length(sequence) == sequence.max_length:
                step.rows.push_back(Row(PADDING, step.tokens, 1, 0, False, 0, step.samples, 1, 0, 0, 0, 0))
                step.tokens += 1
                step.samples += 1
            else:
                sequence.computed = upper_length(sequence) - 1
                self.add_row(step, slot, 1, 1)
        self.submit(phase)
        return (<char*>step.rows.data())[: step.rows.size() * sizeof(Row)]

    def update(self):
        """Wait for the oldest step in flight, and give its tokens to their requests."""
        with nogil:
            (<Phase>self.in_flight.front()).c_wait()
            self.c_update()

    def ending(self, int slot):
        return self.sequences[slot].ending

    def is_in_flight(self, int slot):
        return self.sequences[slot].rows_in_flight > 0

    def end(self, int slot, int ending):
        self.c_end(slot, ending)

    def retire(self):
        """Vacate the slots of ended sequences that no step in flight names, and return them."""
        self.c_retire()
        return self.leaving

    cdef void clear_step(self, ScheduledStep* step) noexcept nogil:
        step.rows.clear()
        step.copies.clear()
        step.tokens = step.samples = step.logprob_entries = step.drafts = step.lookahead = step.longest_hit = 0
        step.processed = step.guided = step.has_eager_rows = step.has_outputs = False
        step.has_adapters = False

    cdef void withdraw_sample(self, Row* row) noexcept nogil:
        """Take back the sampling tokens of a submitted row whose first sample will fail. They are computed again."""
        cdef Sequence* sequence = &self.sequences[row.slot]
        sequence.pending -= row.samples
        sequence.computed -= row.samples
        sequence.drafts = 0
        row.count -= row.samples
        row.samples = 0

    cdef int submit(self, Phase phase) except -1 nogil:
        """Count the phase's step as in flight."""
        self.in_flight.push_back(<void*>phase)
        self.steps_submitted += 1
        return 0

    cdef int c_update(self) except -1 nogil:
        """UPDATE for the oldest step in flight, whose download has ended."""
        cdef void* phase = self.in_flight.front()
        cdef Row* row
        cdef Sequence* sequence
        cdef size_t index
        for index in range((<Phase>phase).step.rows.size()):
            row = &(<Phase>phase).step.rows[index]
            if row.slot == PADDING:
                continue
            sequence = &self.sequences[row.slot]
            sequence.rows_in_flight -= 1
            if sequence.ending:  # it ended after this step was submitted
                continue
            if sequence.outputs_until:
                (<Progress>sequence.progress).reach(certain_end(row))
            if row.samples:
                self.accept(<Phase>phase, row)
            elif row.position + row.count == sequence.max_length:
                self.c_end(row.slot, LENGTH)
        self.in_flight.pop_front()
        self.steps_read += 1
        return 0

    cdef inline int accept(self, Phase phase, const Row* row) except -1 nogil:
        """Append the tokens that the device kept, and lower the bounds by those that it did not."""
        cdef Sequence* sequence = &self.sequences[row.slot]
        cdef SampledToken sampled
        cdef int count = 0, ending = 0
        while count < row.samples and not ending:
            sampled = phase.sampled[row.sample + count]
            if sampled.outcome == DISCARDED:
                break
            ending = sampled.outcome
            if ending < NOT_FINITE:
                if sequence.outputs_until:
                    (<Progress>sequence.progress).reach(sequence.keys.size())
                sequence.keys.push_back(sampled.token)
                (<Progress>sequence.progress).append(
                    sampled.token, phase.logprobs + row.logprobs_at + count * sequence.logprobs, sequence.logprobs
                )
                count += 1
        sequence.pending -= row.samples
        if sequence.running:
            sequence.computed -= row.samples - count
        self.generated_tokens += count
        if row.samples > 1:
            self.count_drafts(sequence, row.samples - 1, max(0, count - 1))

        if ending or <int>sequence.keys.size() == sequence.max_length:
            self.c_end(row.slot, ending or <int>LENGTH)
        elif (<Progress>sequence.progress).watched.load():
            self.advanced.push_back((<Progress>sequence.progress).ticket)
        return 0

    cdef void count_drafts(self, Sequence* sequence, int drafts, int kept) noexcept nogil:
        cdef int place
        self.draft_tokens += drafts
        self.accepted_tokens += kept
        (<Progress>sequence.progress).metrics.count_drafts(drafts, kept)
        for place in range(min(drafts, kept + 1)):
            self.tally.tried[place] += 1
            self.tally.kept[place] += place < kept

    cdef int c_end(self, int slot, int ending) except -1 nogil:
        """Stop scheduling a sequence, unless it has ended before."""
        if not self.sequences[slot].ending:
            self.sequences[slot].ending = ending
            self.just_ended.push_back(slot)
            self.ended += 1
        return 0

    cdef int c_retire(self) except -1 nogil:
        """Vacate the slots that can be, and list them in `leaving`. Their sequences stay readable until `add`."""
        cdef int slot
        cdef size_t kept = 0
        cdef Sequence* sequence
        self.just_ended.clear()
        self.leaving.clear()
        if not self.ended:
            return 0
        for slot in self.order:
            sequence = &self.sequences[slot]
            if sequence.ending and sequence.last_step < self.steps_read:
                self.leaving.push_back(slot)
                self.vacant.push_back(slot)
            else:
                self.order[kept] = slot
                kept += 1
        self.order.resize(kept)
        self.ended -= self.leaving.size()
        return 0
