"""Who holds which block of the KV cache."""

cdef int64_t EVERY_SPACE = -1


cdef class BlockPool:
    """Each block is *active* (sequences hold it), *cached* (only the index knows it) or *free*.

    Cached blocks form a ring in order of release, through `older` and `newer`, with `total` as its
    head. A block may be handed out while steps in flight still use it: the next step that writes
    it comes after them on the same stream.
    """

    def __cinit__(self, int blocks, PrefixIndex index=None):
        cdef int block
        self.total = blocks
        self.index = PrefixIndex(blocks) if index is None else index
        self.holders.assign(blocks, 0)
        self.older.assign(blocks + 1, blocks)
        self.newer.assign(blocks + 1, blocks)
        for block in reversed(range(blocks)):
            self.free.push_back(block)

    def forget(self, int64_t space=EVERY_SPACE):
        """Free the cached blocks of one space, or of all."""
        self.c_forget(space)

    cdef int available(self) noexcept nogil:
        return self.total - self.active

    cdef int allocate(self) noexcept nogil:
        """A free block, or else the least recently used cached one. One must be `available`."""
        if self.free.empty():
            self.evict(self.newer[self.total])
        cdef int block = self.free.back()
        self.free.pop_back()
        self.holders[block] = 1
        self.active += 1
        return block

    cdef void hold(self, int block) noexcept nogil:
        """Share a block that the index has found."""
        if self.holders[block] == 0:
            self.unlink(block)
            self.active += 1
        self.holders[block] += 1

    cdef void release(self, int block) noexcept nogil:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        self.active -= 1
        if not self.index.identities[block]:
            self.free.push_back(block)
            return
        cdef int newest = self.older[self.total]
        self.older[block], self.newer[block] = newest, self.total
        self.newer[newest] = self.older[self.total] = block
        self.cached += 1

    cdef void c_forget(self, int64_t space) noexcept nogil:
        cdef int block = self.newer[self.total]
        while block != self.total:
            if space == EVERY_SPACE or self.index.entries[block].space == space:
                self.evict(block)
            block = self.newer[block]

    cdef void evict(self, int block) noexcept nogil:
        self.unlink(block)
        self.index.remove(block)
        self.free.push_back(block)

    cdef void unlink(self, int block) noexcept nogil:
        """Take a block out of the ring. Its own links stay as they were."""
        self.newer[self.older[block]] = self.newer[block]
        self.older[self.newer[block]] = self.older[block]
        self.cached -= 1
