"""The blocks of the cache, which all groups take from."""

from tmcy.runtime.cache.prefix_tree cimport NONE


cdef class BlockPool:
    """Each block is *active* (sequences hold it), *cached* (only the tree knows it) or *free*.

    Cached blocks form a ring in order of release, through `older` and `newer`, with `total` as its
    head. A block may be handed out while steps in flight still use it: the next step that writes
    it comes after them on the same stream.
    """

    def __cinit__(self, int blocks, PrefixTree tree not None):
        cdef int block
        self.total, self.tree = blocks, tree
        self.holders.assign(blocks, 0)
        self.older.assign(blocks + 1, blocks)
        self.newer.assign(blocks + 1, blocks)
        for block in reversed(range(blocks)):
            self.free.push_back(block)

    cdef int available(self) noexcept nogil:
        return self.total - self.active

    cdef int allocate(self) noexcept nogil:
        """A free block, or else the least recently used cached one. One must be `available`."""
        if self.free.empty():
            self.uncache(self.newer[self.total])
        cdef int block = self.free.back()
        self.free.pop_back()
        self.holders[block] = 1
        self.active += 1
        return block

    cdef void hold(self, int block) noexcept nogil:
        """Share a block that the tree has found."""
        if self.holders[block] == 0:
            self.unlink(block)
            self.active += 1
        self.holders[block] += 1

    cdef void release(self, int block) noexcept nogil:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        self.active -= 1
        if self.tree.places[block] == NONE:
            self.free.push_back(block)
            return
        cdef int newest = self.older[self.total]
        self.older[block], self.newer[block] = newest, self.total
        self.newer[newest] = self.older[self.total] = block
        self.cached += 1

    cdef void uncache(self, int block) noexcept nogil:
        """Take a block out of the tree. It becomes free as soon as nobody holds it."""
        self.tree.detach(block)
        if self.holders[block] == 0:
            self.unlink(block)
            self.free.push_back(block)

    cdef void forget(self, int64_t salt) noexcept nogil:
        """Free the cached blocks of one salt."""
        cdef int block = self.newer[self.total]
        while block != self.total:
            if self.tree.nodes[self.tree.node_of(block)].salt.id == salt:
                self.uncache(block)
            block = self.newer[block]

    cdef void unlink(self, int block) noexcept nogil:
        """Take a block out of the ring. Its own links stay as they were."""
        self.newer[self.older[block]] = self.newer[block]
        self.older[self.newer[block]] = self.older[block]
        self.cached -= 1
