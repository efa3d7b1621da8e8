"""The kinds of cache. Each says which blocks a sequence needs; the bookkeeping follows from that."""

from tmcy.runtime.cache.prefix_tree cimport NONE
from tmcy.runtime.records cimport BLOCK_TOKENS, MAX_DRAFTS, BlockTable, ceil_div


cdef class CacheGroup:
    """Layers that share a block table. This base is full attention, which needs every block.

    A subclass overrides the four methods that come first.
    """

    def __cinit__(self):
        self.paged = True

    def peak(self, int length, int chunk):
        """The most blocks that a sequence of `length` holds, when a step computes at most `chunk` of its tokens."""
        return self.c_peak(length, chunk)

    cdef int first_needed(self, int position) noexcept nogil:
        """The first entry that computing `position` reads."""
        return 0

    cdef int c_peak(self, int length, int chunk) noexcept nogil:
        return ceil_div(length, BLOCK_TOKENS)

    cdef int entries(self, const Sequence* sequence, int end) noexcept nogil:
        """How long the table must be to compute up to `end`. A prompt that starts is sure of room to its end."""
        return ceil_div(max(end, <int>sequence.keys.size()), BLOCK_TOKENS)

    cdef bint keeps(self, const Sequence* sequence, int entry, int end) noexcept nogil:
        """Whether a new entry gets a block, as the table grows to compute up to `end`."""
        return True

    cdef int match(self, const Sequence* sequence, int limit) noexcept nogil:
        """The most full blocks of the sequence's path, up to `limit`, after which this group can resume."""
        cdef int entry = limit
        while entry > self.first_needed(limit * BLOCK_TOKENS):
            entry -= 1
            if self.pool.tree.block_at(sequence.path[entry], self.index) == NONE:
                limit = entry
        return limit

    cdef int adopt(self, Sequence* sequence) except -1 nogil:
        """Hold the cached blocks that resuming at the end of the path needs."""
        cdef BlockTable* table = &sequence.tables[self.index]
        cdef int entry
        table.cached = sequence.path.size()
        table.first_held = self.first_needed(table.cached * BLOCK_TOKENS)
        table.blocks.assign(table.cached, 0)
        for entry in range(table.first_held, table.cached):
            table.blocks[entry] = self.pool.tree.block_at(sequence.path[entry], self.index)
            self.pool.hold(table.blocks[entry])
        return 0

    cdef int missing(self, const Sequence* sequence, int end) noexcept nogil:
        """The blocks that `reserve` would take."""
        cdef int entries = self.entries(sequence, end), entry, count = 0
        for entry in range(<int>sequence.tables[self.index].blocks.size(), entries):
            count += self.keeps(sequence, entry, end)
        return count

    cdef int reserve(self, Sequence* sequence, int end) except -1 nogil:
        cdef BlockTable* table = &sequence.tables[self.index]
        cdef int entries = self.entries(sequence, end), entry
        for entry in range(<int>table.blocks.size(), entries):
            table.blocks.push_back(self.pool.allocate() if self.keeps(sequence, entry, end) else <int>NONE)
        return 0

    cdef void share(self, Sequence* sequence, int full) noexcept nogil:
        """Offer the prefix tree the blocks that it holds among its first `full`."""
        cdef BlockTable* table = &sequence.tables[self.index]
        table.cached = max(table.cached, table.first_held)
        while table.cached < full:
            if table.blocks[table.cached] != NONE:
                self.pool.tree.attach(sequence.path[table.cached], self.index, table.blocks[table.cached])
            table.cached += 1

    cdef void trim(self, Sequence* sequence, int position) noexcept nogil:
        """Give up the blocks that nothing from `position` on reads. Their entries still name valid blocks."""
        cdef BlockTable* table = &sequence.tables[self.index]
        while table.first_held < self.first_needed(position):
            self.release(sequence, table.first_held)
            table.first_held += 1

    cdef void release(self, Sequence* sequence, int entry) noexcept nogil:
        cdef BlockTable* table = &sequence.tables[self.index]
        if table.first_held <= entry < <int>table.blocks.size() and table.blocks[entry] != NONE:
            self.pool.release(table.blocks[entry])


cdef class WindowGroup(CacheGroup):
    """Attention in which a token sees `window` positions, its own included."""

    cdef int window

    def __cinit__(self, int window):
        self.window = window

    cdef int first_needed(self, int position) noexcept nogil:
        return max(0, position - self.window + 1) // BLOCK_TOKENS

    cdef int c_peak(self, int length, int chunk) noexcept nogil:
        cdef int span = min(self.window, length) + chunk + MAX_DRAFTS  # a drafter writes ahead of the chunk
        return min(ceil_div(length, BLOCK_TOKENS), ceil_div(span, BLOCK_TOKENS) + 1)

    cdef int entries(self, const Sequence* sequence, int end) noexcept nogil:
        return ceil_div(end, BLOCK_TOKENS)


cdef class RecurrentGroup(CacheGroup):
    """Layers that carry a state from token to token.

    Entry i holds the state after the last position computed in block i, or is -1. A step reads the
    entry of the position before its first, and writes each entry of its own positions that has a block.
    A draft reaches the state only once it has been kept. So a full block's entry is a snapshot, from which
    another sequence can resume. Snapshots are large: a prompt leaves one at its last block boundary and one
    where it parts from the cached prompts, as after a common system prompt. Decoding leaves only its latest.
    """

    def __cinit__(self):
        self.paged = False

    cdef int first_needed(self, int position) noexcept nogil:
        return max(0, position - 1) // BLOCK_TOKENS

    cdef int c_peak(self, int length, int chunk) noexcept nogil:
        # The state read, the two entries that the step may end in, and the snapshots between them.
        return min(ceil_div(length, BLOCK_TOKENS), 3 if chunk <= BLOCK_TOKENS else 5)

    cdef int entries(self, const Sequence* sequence, int end) noexcept nogil:
        return ceil_div(end, BLOCK_TOKENS)

    cdef bint keeps(self, const Sequence* sequence, int entry, int end) noexcept nogil:
        cdef int earliest_end = end - (MAX_DRAFTS + 1)  # `end` includes the positions that a drafter writes ahead
        if (entry + 1) * BLOCK_TOKENS >= earliest_end:
            return True
        return entry == prompt_snapshot(sequence) or entry == sequence.matched - 1

    cdef void share(self, Sequence* sequence, int full) noexcept nogil:
        cdef int entry, block
        for entry in range(max(sequence.tables[self.index].cached - 1, prompt_snapshot(sequence) + 1), full - 1):
            block = self.pool.tree.block_at(sequence.path[entry], self.index)
            if block != NONE:
                self.pool.uncache(block)
        CacheGroup.share(self, sequence, full)


cdef inline int prompt_snapshot(const Sequence* sequence) noexcept nogil:
    """The last entry at which an equal prompt could resume, since its last token is always computed."""
    return (sequence.prompt_length - 1) // BLOCK_TOKENS - 1
