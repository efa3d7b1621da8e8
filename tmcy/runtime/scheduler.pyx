"""Chooses what each step computes. It counts tokens and blocks, and touches no tensor."""

from tmcy.runtime.progress cimport NOT_FINITE, Progress
from tmcy.runtime.records cimport BLOCK_TOKENS, Chunk, ceil_div
from tmcy.runtime.sync cimport unix_microseconds


cdef class Scheduler:
    """Serves sequences oldest first.

    Every decoding sequence gets its token, and prompts share `prefill_budget` tokens. A sequence
    starts only when there are blocks for all that it holds, and nobody overtakes it. When a running
    one needs a block and none is left, the youngest give theirs up; they start again later from
    whatever the cache has kept. The oldest sequence therefore always advances, provided that no
    `max_length` exceeds the pool.

    A step is scheduled before the previous one is read, so lengths count the draws in flight.
    """

    def __cinit__(self, BatchTable table not None, BlockPool pool not None, int prefill_budget):
        self.table = table
        self.pool = pool
        self.board = MetricsBoard()
        self.prefill_budget = prefill_budget
        self.report()

    cdef int schedule(self, Step* step) except -1 nogil:
        cdef int budget = self.prefill_budget
        cdef int rank, slot, count
        cdef Sequence* sequence
        step.chunks.clear()
        step.tokens = step.samples = step.logprob_entries = 0
        step.processed = step.guided = step.patched = step.tapped = False
        for rank in range(<int>self.table.order.size()):
            slot = self.table.order[rank]
            sequence = &self.table.sequences[slot]
            if sequence.ending or sequence.spent:
                continue
            if sequence.blocks.empty():
                if budget == 0 or not self.start(sequence):
                    break
            elif not self.grow(sequence, rank):
                break
            count = sequence.length - sequence.computed
            if count > 1:
                count = min(count, budget)
                budget -= count
            if count:
                self.add_chunk(step, slot, count)
        return 0

    cdef int end(self, Sequence* sequence, int ending) except -1 nogil:
        """Stop scheduling a sequence, and take back its blocks."""
        cdef int block
        sequence.ending = ending
        if sequence.transient or ending == NOT_FINITE:
            for block in sequence.blocks:
                self.pool.index.remove(block)
        else:
            self.share(sequence)
        self.drop_blocks(sequence)
        if sequence.transient and sequence.scattered:
            self.pool.c_forget(sequence.chain.space)
        return 0

    cdef void report(self) noexcept nogil:
        """Publish the figures as they stand."""
        figures = &self.board.draft
        figures.admitted_seqs = self.table.admitted
        figures.slotted_seqs, figures.free_slots = self.table.order.size(), self.table.vacant.size()
        figures.active_seqs = self.active
        figures.total_blocks, figures.free_blocks = self.pool.total, self.pool.free.size()
        figures.active_blocks, figures.cached_blocks = self.pool.active, self.pool.cached
        self.board.publish()

    cdef int start(self, Sequence* sequence) except -1 nogil:
        """Give a sequence its cached prefix and fresh blocks for the rest. 0 if there are too few."""
        # The last token is computed for its logits, and so is any position whose outputs are wanted.
        cdef int reusable = min(sequence.length - 1, <int>sequence.keys.size(), sequence.tapped_from)
        cdef int needed = ceil_div(sequence.length, BLOCK_TOKENS)
        cdef int shared = 0
        cdef int block
        sequence.chain.parent, sequence.chain.blocks = sequence.root, 0
        self.hits.clear()
        while sequence.chain.blocks < reusable // BLOCK_TOKENS:
            block = self.pool.index.follow(&sequence.chain, &sequence.keys[sequence.chain.blocks * BLOCK_TOKENS])
            if block < 0:
                break
            self.hits.push_back(block)
            shared += self.pool.holders[block] > 0
        if needed - shared > self.pool.available():
            return 0

        for block in self.hits:
            self.pool.hold(block)
            sequence.blocks.push_back(block)
        while <int>sequence.blocks.size() < needed:
            sequence.blocks.push_back(self.pool.allocate())
        sequence.computed = self.hits.size() * BLOCK_TOKENS
        self.active += 1
        if (<Progress>sequence.progress).metrics.scheduled.set_once(unix_microseconds()):
            (<Progress>sequence.progress).metrics.cached.store(sequence.computed)
            self.board.draft.prompt_tokens += sequence.prompt_length
            self.board.draft.prefix_hit_tokens += sequence.computed
        return 1

    cdef int grow(self, Sequence* sequence, int rank) except -1 nogil:
        """Make room for a running sequence's newest token, at the cost of younger ones. 0 if it must wait."""
        cdef int youngest = self.table.order.size() - 1
        cdef Sequence* victim
        if not sequence.transient:
            self.share(sequence)
        if <int>sequence.blocks.size() * BLOCK_TOKENS >= sequence.length:
            return 1
        while self.pool.available() == 0 and youngest > rank:
            victim = &self.table.sequences[self.table.order[youngest]]
            youngest -= 1
            if victim.blocks.empty():
                continue
            self.share(victim)
            self.drop_blocks(victim)
            victim.scattered = True
            if not victim.spent:
                preempted = &(<Progress>victim.progress).metrics.preempted
                preempted.store(preempted.load() + 1)
                self.board.draft.preemptions += 1
        if self.pool.available() == 0:
            return 0
        sequence.blocks.push_back(self.pool.allocate())
        return 1

    cdef int add_chunk(self, Step* step, int slot, int count) except -1 nogil:
        cdef Sequence* sequence = &self.table.sequences[slot]
        cdef int position = sequence.computed
        cdef int end = position + count
        cdef Chunk chunk = Chunk(slot, step.tokens, position, count, max(position, sequence.tapped_from), -1, 0)
        step.tokens += count
        step.patched |= position < sequence.patched_until
        step.tapped |= chunk.tapped < min(end, sequence.tapped_until)
        sequence.computed = end
        sequence.tapped_from = max(sequence.tapped_from, end)
        sequence.last_step = self.table.next_step
        # A prefill writes its blocks before anyone in the step reads; a decode does not.
        if count > 1 and not sequence.transient:
            self.share(sequence)

        if end < sequence.length:
            self.board.draft.partial_prefills += 1
        else:
            if sequence.length < sequence.max_length:
                chunk.sample, chunk.logprobs_at = step.samples, step.logprob_entries
                step.samples += 1
                step.logprob_entries += sequence.logprobs
                step.processed |= sequence.processed
                step.guided |= sequence.guided
                sequence.length += 1
            sequence.spent = sequence.length == sequence.max_length
        step.chunks.push_back(chunk)
        return 0

    cdef int share(self, Sequence* sequence) except -1 nogil:
        """Enter in the index the blocks that are computed in full and whose tokens the host knows.

        Nobody else looks for the blocks of a transient sequence, so those wait until it is preempted.
        """
        cdef int full = min(sequence.computed, <int>sequence.keys.size()) // BLOCK_TOKENS
        cdef int next
        while sequence.chain.blocks < full:
            next = sequence.chain.blocks
            self.pool.index.extend(&sequence.chain, &sequence.keys[next * BLOCK_TOKENS], sequence.blocks[next])
        return 0

    cdef void drop_blocks(self, Sequence* sequence) noexcept nogil:
        """Release the tail first, so that it is evicted before the prefix that it depends on."""
        self.active -= not sequence.blocks.empty()
        sequence.computed = 0
        while not sequence.blocks.empty():
            self.pool.release(sequence.blocks.back())
            sequence.blocks.pop_back()
