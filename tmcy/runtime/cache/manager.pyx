"""A sequence's blocks in all the cache groups."""

from libc.stdint cimport int64_t

from tmcy.runtime.cache.groups cimport CacheGroup
from tmcy.runtime.cache.prefix_tree cimport NONE
from tmcy.runtime.records cimport BLOCK_TOKENS, MAX_DRAFTS, ceil_div, full_blocks


cdef class CacheManager:
    """Finds cached prefixes, and takes and returns blocks, for several groups over one pool.

    Attributes:
        can_rewind: whether positions that have been computed can be computed again, as a rejected draft's are.
    """

    def __cinit__(self, groups, int blocks, int hash_bits=30):
        cdef CacheGroup group
        self.owned_groups = tuple(groups)
        self.tree = PrefixTree(blocks, len(self.owned_groups), hash_bits)
        self.pool = BlockPool(blocks, self.tree)
        self.can_rewind = True
        for group in self.owned_groups:
            group.pool, group.index = self.pool, self.groups.size()
            self.groups.push_back(<void*>group)
            self.can_rewind &= group.paged

    def forget(self, int64_t salt):
        """Free the cached blocks of one salt."""
        self.pool.forget(salt)

    def reset(self):
        """Forget every cached prefix. Running sequences keep their blocks."""
        cdef int block
        for block in range(self.pool.total):
            if self.tree.node_of(block) != NONE:
                self.pool.uncache(block)

    cdef int start(self, Sequence* sequence) except -1 nogil:
        """Give a sequence the longest cached prefix from which every group can resume."""
        # The last token is computed for its logits, and so is any position whose outputs are wanted.
        cdef int reusable = min(<int>sequence.keys.size() - 1, sequence.outputs_from) // BLOCK_TOKENS
        cdef int node = NONE, hit, agreed = -1
        cdef void* group
        while <int>sequence.path.size() < reusable:
            node = self.tree.find(sequence.salt, node, &sequence.keys[sequence.path.size() * BLOCK_TOKENS])
            if node == NONE:
                break
            sequence.path.push_back(node)
        hit = sequence.matched = sequence.path.size()
        while hit != agreed:
            agreed = hit
            for group in self.groups:
                hit = (<CacheGroup>group).match(sequence, hit)

        sequence.path.resize(hit)
        if hit:
            self.tree.hold(sequence.path.back())
        sequence.tables.resize(self.groups.size())
        for group in self.groups:
            (<CacheGroup>group).adopt(sequence)
        sequence.running, sequence.settled = True, hit
        sequence.computed = sequence.reserved = hit * BLOCK_TOKENS
        self.running += 1
        return 0

    cdef int known_tokens(self, const Sequence* sequence) noexcept nogil:
        """How many of its first tokens the prefix tree knows. Their blocks may be gone."""
        cdef int node = NONE, known = 0
        while known + BLOCK_TOKENS < <int>sequence.keys.size():
            node = self.tree.find(sequence.salt, node, &sequence.keys[known])
            if node == NONE:
                break
            known += BLOCK_TOKENS
        return known

    cdef bint can_copy_last_block(self, const Sequence* sequence, const Sequence* twin) noexcept nogil:
        """Whether a sequence that has just started lacks only its prompt's last block, and the twin holds that."""
        cdef int entry = (sequence.prompt_length - 1) // BLOCK_TOKENS
        cdef size_t group
        for group in range(self.groups.size()):
            if twin.tables[group].first_held > entry:
                return False
        return sequence.computed == entry * BLOCK_TOKENS

    cdef int copy_last_block(self, const Sequence* sequence, const Sequence* twin,
                             vector[BlockCopy]& copies) except -1 nogil:
        """List the copies, once the sequence has reserved its own blocks."""
        cdef int entry = (sequence.prompt_length - 1) // BLOCK_TOKENS
        cdef size_t group
        for group in range(self.groups.size()):
            copies.push_back(BlockCopy(twin.tables[group].blocks[entry], sequence.tables[group].blocks[entry]))
        return 0

    cdef int fitting_chunk(self, const Sequence* sequence, int count) noexcept nogil:
        """`count` tokens of a prompt, or fewer if its windows and that many together would exceed the pool."""
        cdef int peak, length = min(<int>sequence.keys.size() + MAX_DRAFTS + 1, sequence.max_length)
        cdef void* group
        while count > BLOCK_TOKENS:
            peak = 0
            for group in self.groups:
                peak += (<CacheGroup>group).c_peak(length, count)
            if peak <= self.pool.total:
                break
            count = max(<int>BLOCK_TOKENS, count // 2)
        return count

    cdef int missing(self, Sequence* sequence, int end) except -1 nogil:
        """Cache a sequence's full blocks, trim those that it has passed, and count those that it lacks up to `end`."""
        cdef int known = sequence.keys.size(), count = 0
        cdef void* group
        sequence.settled = full_blocks(sequence)
        if not sequence.transient:
            self.share(sequence, False)
        for group in self.groups:
            (<CacheGroup>group).trim(sequence, min(sequence.computed, known - 1))
            count += (<CacheGroup>group).missing(sequence, end)
        return count

    cdef int reserve(self, Sequence* sequence, int end) except -1 nogil:
        """Take what is `missing`, which must be available."""
        cdef void* group
        if end > sequence.reserved:
            sequence.reserved = ceil_div(end, BLOCK_TOKENS) * BLOCK_TOKENS
            for group in self.groups:
                (<CacheGroup>group).reserve(sequence, end)
        return 0

    cdef int share_prefill(self, Sequence* sequence) except -1 nogil:
        """Let later rows of this step use the blocks that a prefill is about to write."""
        return 0 if sequence.transient else self.share(sequence, True)

    cdef int preempt(self, Sequence* sequence) except -1 nogil:
        """Take a sequence's blocks. Those that stay cached long enough are its again at `start`."""
        self.share(sequence, False)
        self.release(sequence)
        sequence.left_blocks = True
        return 0

    cdef int finish(self, Sequence* sequence, bint valid) except -1 nogil:
        """Take the blocks of a sequence that has ended. They stay cached if they are `valid` and others may ask."""
        cdef int node, group, block
        if not valid:
            for node in sequence.path:
                for group in range(<int>self.groups.size()):
                    block = self.tree.block_at(node, group)
                    if block != NONE:
                        self.pool.uncache(block)
        elif sequence.running and not sequence.transient:
            self.share(sequence, False)
        self.release(sequence)
        if sequence.transient and sequence.left_blocks:
            self.pool.forget(sequence.salt.id)
        return 0

    cdef void release(self, Sequence* sequence) noexcept nogil:
        """Undo `start`. The tail goes first, so that it is evicted before the prefix that it depends on."""
        cdef int entry, entries = 0
        cdef size_t index
        if not sequence.running:
            return
        for index in range(self.groups.size()):
            entries = max(entries, <int>sequence.tables[index].blocks.size())
        for entry in reversed(range(entries)):
            for index in range(self.groups.size()):
                (<CacheGroup>self.groups[index]).release(sequence, entry)
        if not sequence.path.empty():
            self.tree.release(sequence.path.back())
        sequence.path.clear()
        sequence.running, sequence.computed = False, 0
        self.running -= 1

    cdef int share(self, Sequence* sequence, bint paged_only) except -1 nogil:
        """Enter in the tree the blocks that are computed in full and whose tokens the host knows."""
        cdef int full = full_blocks(sequence)
        cdef int node = <int>NONE if sequence.path.empty() else sequence.path.back()
        cdef void* group
        while <int>sequence.path.size() < full:
            node = self.tree.descend(sequence.salt, node, &sequence.keys[sequence.path.size() * BLOCK_TOKENS])
            sequence.path.push_back(node)
        for group in self.groups:
            if (<CacheGroup>group).paged or not paged_only:
                (<CacheGroup>group).share(sequence, full)
        return 0
