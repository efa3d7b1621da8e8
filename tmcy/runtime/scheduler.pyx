"""Chooses what each step computes. It counts tokens and blocks, and touches no tensor."""

cimport cython
from libc.limits cimport INT_MAX
from libc.stdint cimport int32_t
from libc.string cimport memcmp

from tmcy.runtime.progress cimport NOT_FINITE, NOTHING_ALLOWED, Progress
from tmcy.runtime.records cimport BLOCK_TOKENS, Salt, cache_end, full_blocks, is_decoding, upper_length
from tmcy.runtime.sync cimport unix_microseconds

cdef enum:
    STREAMING_TOKENS = 8  # a sequence that has generated this many is streaming: its own burst of prompts has passed
    PATIENCE = 2  # for each of a prompt's uncached tokens, later prompts of this many tokens may go first
    MIN_COPIED_TOKENS = 16


@cython.final
cdef class Scheduler:
    """Serves sequences by priority, and then oldest first.

    Every decoding sequence gets its token, and prompts share `prefill_budget` tokens. A sequence
    starts only when there are blocks for it, and nobody behind it starts first. When a running one
    needs a block and none is left, the last in the order give theirs up; they start again later from
    whatever the cache has kept. The first sequence therefore always advances, provided that the pool
    holds its peak.

    A prompt that arrives while others are streaming must not stall them: it fills steps only up to
    `short_step` tokens, and short prompts pass long ones, for a bounded time. Prompts that arrive together, as
    an offline job's do, keep their order and the whole budget.

    A *twin* has the same prompt as the sequence before it, as samples of one prompt do. It starts a step
    later, from a copy of that one's last block, and computes only its last token.

    A step is scheduled before the previous one is read, so positions and blocks are for upper bounds.
    Each step leaves as many drafts as `policy` says, and the next verifies them.
    """

    def __cinit__(self, PersistentBatch batch not None, CacheManager cache not None, DraftPolicy policy not None, *,
                  int prefill_budget, int short_step):
        self.batch = batch
        self.cache = cache
        self.board = MetricsBoard()
        self.prefill_budget, self.short_step, self.policy = prefill_budget, short_step, policy
        self.report()

    cdef int schedule(self, ScheduledStep* step) except -1 nogil:
        cdef int budget = self.prefill_budget, withheld = self.withheld_budget()
        cdef int rank, slot, count, room
        cdef bint may_start = True
        cdef Sequence* sequence
        cdef Sequence* twin
        cdef Sequence* previous = NULL  # the latest that is running, and what it held before this step
        cdef int previous_computed = 0
        self.reclaim()
        self.place_arrivals()
        self.batch.clear_step(step)
        step.drafts = self.policy.choose(&self.batch.tally, self.batch.order.size(), self.context)
        step.lookahead = self.policy.lookahead
        self.context = self.streaming_tokens = 0
        for rank in range(<int>self.batch.order.size()):
            slot = self.batch.order[rank]
            sequence = &self.batch.sequences[slot]
            if sequence.ending or is_spent(sequence):
                continue
            if upper_length(sequence) > sequence.recompute_past and not self.recompute(sequence):
                continue
            room = max(0, budget - withheld) if sequence.interrupts else budget
            if not sequence.running:
                may_start = may_start and room
                if not may_start:
                    continue
                twin = previous if self.cache.can_rewind and are_twins(sequence, previous) else <Sequence*>NULL
                if twin and previous_computed < twin.prompt_length - 1:
                    if not sequence.waited_for_twin:
                        sequence.waited_for_twin = True
                        continue
                    twin = NULL
                may_start = self.start(step, sequence, twin, rank, room)
                if not may_start:
                    continue
            previous, previous_computed = sequence, sequence.computed
            if sequence.computed + 1 < upper_length(sequence):
                count = self.chunk_size(sequence, room)
                budget -= count
            elif sequence.drafts:
                count = min(1 + min(sequence.drafts, step.drafts), room_for_samples(sequence))
            else:
                count = 1
            if count and (has_room(sequence, count, step.lookahead) or self.make_room(sequence, rank, count, False)):
                self.add_row(step, slot, count)
            else:
                may_start = False
        self.prefilled += self.prefill_budget - budget
        return 0

    cdef int withheld_budget(self) noexcept nogil:
        """What the prompts that interrupt streams may not use of a step's budget."""
        cdef int allowed = max(self.short_step - self.streaming_tokens, self.short_step // 2)
        return max(0, self.prefill_budget - allowed) if self.streaming_tokens else 0

    cdef void place_arrivals(self) noexcept nogil:
        """Move each new sequence that interrupts streams ahead of the prompts that are due later."""
        cdef int rank, place, slot, known
        cdef Sequence* sequence
        cdef Sequence* other
        if self.placed == self.batch.admitted:
            return
        self.placed = self.batch.admitted
        for rank in range(<int>self.batch.order.size()):
            slot = self.batch.order[rank]
            sequence = &self.batch.sequences[slot]
            if sequence.due >= 0:
                continue
            sequence.due, sequence.interrupts = self.prefilled, self.streaming_tokens > 0
            sequence.waited_for_twin = False
            if not sequence.interrupts:
                continue
            known = self.cache.known_tokens(sequence)
            sequence.due += PATIENCE * (sequence.prompt_length - known)
            place = rank
            while place:
                other = &self.batch.sequences[self.batch.order[place - 1]]
                if other.priority != sequence.priority or other.due <= sequence.due:
                    break
                if start_alike(sequence, other, known + BLOCK_TOKENS):  # it is about to compute what this one needs
                    break
                self.batch.order[place] = self.batch.order[place - 1]
                place -= 1
            self.batch.order[place] = slot

    cdef int reclaim(self) except -1 nogil:
        """Take back the blocks of the sequences that have just ended."""
        cdef int slot, ending
        cdef bint spoilt
        for slot in self.batch.just_ended:
            ending = self.batch.sequences[slot].ending
            # After a failed sample, the step in flight computes the same position again, from a state that is past it.
            spoilt = ending == NOT_FINITE or (ending == NOTHING_ALLOWED and not self.cache.can_rewind)
            self.cache.finish(&self.batch.sequences[slot], not spoilt)
        self.batch.just_ended.clear()
        return 0

    cdef int postpone_sample(self, Row* row) except -1 nogil:
        """A submitted row cannot sample after all. A later step tries again."""
        cdef Sequence* sequence = &self.batch.sequences[row.slot]
        self.batch.withdraw_sample(row)
        return 0 if self.cache.can_rewind else self.preempt(sequence)

    cdef void report(self) noexcept nogil:
        """Publish the figures as they stand."""
        figures = &self.board.current
        figures.admitted_seqs, figures.generated_tokens = self.batch.admitted, self.batch.generated_tokens
        figures.draft_tokens, figures.accepted_tokens = self.batch.draft_tokens, self.batch.accepted_tokens
        figures.slotted_seqs, figures.free_slots = self.batch.order.size(), self.batch.vacant.size()
        figures.active_seqs = self.cache.running
        figures.total_blocks, figures.free_blocks = self.cache.pool.total, self.cache.pool.free.size()
        figures.active_blocks, figures.cached_blocks = self.cache.pool.active, self.cache.pool.cached
        self.board.publish()

    cdef int start(self, ScheduledStep* step, Sequence* sequence, const Sequence* twin, int rank,
                   int budget) except -1 nogil:
        """Give a sequence its cached prefix and blocks for its first chunk. 0 if it must wait."""
        if sequence.rows_in_flight:  # it was preempted, and the host has yet to learn its length
            return 0
        self.cache.start(sequence)
        cdef bint copies = twin != NULL and self.cache.can_copy_last_block(sequence, twin)
        if copies:
            sequence.computed = sequence.prompt_length - 1
        if not self.make_room(sequence, rank, self.chunk_size(sequence, budget), True):
            self.cache.release(sequence)
            return 0
        if copies:
            self.cache.copy_last_block(sequence, twin, step.copies)
        if (<Progress>sequence.progress).metrics.scheduled.set_once(unix_microseconds()):
            (<Progress>sequence.progress).metrics.cached.store(sequence.computed)
            self.board.current.prompt_tokens += sequence.prompt_length
            self.board.current.prefix_hit_tokens += sequence.computed
        return 1

    cdef int recompute(self, Sequence* sequence) except -1 nogil:
        """Start a sequence again under its later cache variant. 0 while the host has yet to learn its length."""
        if sequence.rows_in_flight:
            return 0
        if sequence.running:
            self.cache.preempt(sequence)
        sequence.salt.variant, sequence.rope_length = sequence.later_variant, sequence.keys.size()
        sequence.recompute_past, sequence.drafts = INT_MAX, 0
        return 1

    cdef int chunk_size(self, const Sequence* sequence, int budget) noexcept nogil:
        return self.cache.fitting_chunk(sequence, min(upper_length(sequence) - sequence.computed, budget))

    cdef int make_room(self, Sequence* sequence, int rank, int count, bint starting) except -1 nogil:
        """Reserve blocks for `count` more positions, at the cost of sequences behind this one. 0 if there are too few.

        One that is `starting` displaces only those of a lower priority.
        """
        cdef int end = cache_end(sequence, sequence.computed + count, self.policy.lookahead)
        cdef int missing = self.cache.missing(sequence, end)
        cdef int last = self.batch.order.size() - 1
        cdef Sequence* victim
        while missing and missing > self.cache.pool.available():
            victim = &self.batch.sequences[self.batch.order[last]]
            if last == rank or (starting and victim.priority == sequence.priority):
                return 0
            if victim.running:
                self.preempt(victim)
            last -= 1
        self.cache.reserve(sequence, end)
        return 1

    cdef int preempt(self, Sequence* sequence) except -1 nogil:
        if not is_spent(sequence):
            preempted = &(<Progress>sequence.progress).metrics.preempted
            preempted.store(preempted.load() + 1)
            self.board.current.preemptions += 1
        sequence.drafts = 0
        return self.cache.preempt(sequence)

    cdef inline int add_row(self, ScheduledStep* step, int slot, int count) except -1 nogil:
        cdef Sequence* sequence = &self.batch.sequences[slot]
        cdef int length = upper_length(sequence)
        cdef int samples = max(0, sequence.computed + count - length + 1)  # after the newest token and each draft
        if not samples:
            self.board.current.partial_prefills += 1
        self.batch.add_row(step, slot, count, samples if length < sequence.max_length else 0)
        if samples:
            sequence.due = min(sequence.due, self.prefilled)
        sequence.drafts = step.drafts if samples and takes_drafts(sequence) else 0
        self.context += sequence.computed
        if samples and <int>sequence.keys.size() >= sequence.prompt_length + STREAMING_TOKENS:
            self.streaming_tokens += samples
        return 0 if is_decoding(&step.rows.back()) else self.cache.share_prefill(sequence)


cdef bint start_alike(const Sequence* one, const Sequence* other, int tokens) noexcept nogil:
    """Whether their first `tokens` have the same cache."""
    if min(one.keys.size(), other.keys.size()) < <size_t>tokens or memcmp(&one.salt, &other.salt, sizeof(Salt)):
        return False
    return memcmp(one.keys.const_data(), other.keys.const_data(), tokens * sizeof(int32_t)) == 0


cdef bint are_twins(const Sequence* sequence, const Sequence* other) noexcept nogil:
    """Whether a copy of the other's last block would spare a new sequence enough tokens."""
    cdef int copied = sequence.prompt_length - 1
    if other == NULL or other.prompt_length != <int>sequence.keys.size() or other.max_length <= copied + 2:
        return False
    if other.prompt_length != sequence.prompt_length or sequence.outputs_from < copied:
        return False
    return copied % BLOCK_TOKENS >= MIN_COPIED_TOKENS and start_alike(sequence, other, copied)


cdef inline bint is_spent(const Sequence* sequence) noexcept nogil:
    """Whether the steps in flight may bring it to its length limit."""
    cdef int limit = sequence.max_length
    return upper_length(sequence) == limit and (sequence.pending > 0 or sequence.computed == limit)


cdef inline bint has_room(const Sequence* sequence, int count, int lookahead) noexcept nogil:
    """Whether `count` more positions need no block, and there is none to cache or trim: 63 decode steps in 64."""
    cdef int end = cache_end(sequence, sequence.computed + count, lookahead)
    return end <= sequence.reserved and full_blocks(sequence) == sequence.settled


cdef inline int room_for_samples(const Sequence* sequence) noexcept nogil:
    return min(sequence.max_length - 1, sequence.recompute_past) + 1 - upper_length(sequence)


cdef inline bint takes_drafts(const Sequence* sequence) noexcept nogil:
    """Inner layers' outputs are written in mid-pass, so the host must know their positions when it submits a step."""
    return sequence.eager_until <= sequence.prompt_length
