"""Finds the blocks that hold given tokens after a given prefix."""

from libc.string cimport memcmp, memcpy


cdef class PrefixTree:
    """A trie with a node for each full block of tokens, stored as one hash table.

    A hash only finds candidates: the salt, the parent and all the tokens confirm one, so by induction
    a match has the whole prefix in common. A node has at most one block in each cache group. It lives
    while a block, a child or a sequence refers to it, so the blocks of a sliding window can be found
    after those before them are gone.

    Args:
        hash_bits: fewer than the default makes hashes collide, for tests.
    """

    def __cinit__(self, int blocks, int groups, int hash_bits=30):
        self.groups, self.unused = groups, NONE
        self.bucket_mask = (1 << min(hash_bits, (<object>blocks).bit_length() + 1)) - 1
        self.buckets.assign(self.bucket_mask + 1, NONE)
        self.places.assign(blocks, NONE)

    @property
    def size(self):
        """The nodes in use."""
        return sum([self.nodes[index].references > 0 for index in range(self.nodes.size())])

    cdef int find(self, Salt salt, int parent, const int32_t* keys) noexcept nogil:
        """The child of `parent` that has one block's `keys`, or NONE. A first block's parent is NONE."""
        return self.find_in(self.bucket_of(salt, parent, keys), salt, parent, keys)

    cdef int find_in(self, unsigned bucket, Salt salt, int parent, const int32_t* keys) noexcept nogil:
        cdef int index = self.buckets[bucket]
        cdef TreeNode* node
        while index != NONE:
            node = &self.nodes[index]
            if node.parent == parent and memcmp(&node.salt, &salt, sizeof(Salt)) == 0:
                if memcmp(node.keys, keys, sizeof(node.keys)) == 0:
                    break
            index = node.next
        return index

    cdef int descend(self, Salt salt, int parent, const int32_t* keys) except -1 nogil:
        """Move a sequence's reference from `parent` to that child, which is made if need be, and return it."""
        cdef unsigned bucket = self.bucket_of(salt, parent, keys)
        cdef int index = self.find_in(bucket, salt, parent, keys)
        if index != NONE:
            self.hold(index)
            self.release(parent)
            return index
        if self.unused == NONE:
            self.nodes.resize(self.nodes.size() + 1)
            self.blocks.resize(self.blocks.size() + self.groups, NONE)
            index = self.nodes.size() - 1
        else:
            index = self.unused
            self.unused = self.nodes[index].next
        cdef TreeNode* node = &self.nodes[index]
        memcpy(node.keys, keys, sizeof(node.keys))
        node.salt, node.parent, node.references = salt, parent, 1  # the reference to the parent is now the child's
        node.bucket, node.next = bucket, self.buckets[bucket]
        self.buckets[bucket] = index
        return index

    cdef void hold(self, int node) noexcept nogil:
        self.nodes[node].references += 1

    cdef void release(self, int node) noexcept nogil:
        """Drop a reference, and with it the nodes that nothing else refers to."""
        cdef TreeNode* dying
        cdef int32_t* link
        while node != NONE:
            dying = &self.nodes[node]
            dying.references -= 1
            if dying.references:
                return
            link = &self.buckets[dying.bucket]
            while link[0] != node:
                link = <int32_t*>&self.nodes[link[0]].next
            link[0] = dying.next
            dying.next = self.unused
            self.unused = node
            node = dying.parent

    cdef int block_at(self, int node, int group) noexcept nogil:
        return self.blocks[node * self.groups + group]

    cdef int node_of(self, int block) noexcept nogil:
        return NONE if self.places[block] == NONE else self.places[block] // self.groups

    cdef void attach(self, int node, int group, int block) noexcept nogil:
        """Make `block` the node's in that group, unless another already is."""
        cdef int place = node * self.groups + group
        if self.blocks[place] == NONE:
            self.blocks[place], self.places[block] = block, place
            self.hold(node)

    cdef void detach(self, int block) noexcept nogil:
        cdef int node = self.node_of(block)
        if node != NONE:
            self.blocks[self.places[block]] = NONE
            self.places[block] = NONE
            self.release(node)

    cdef unsigned bucket_of(self, Salt salt, int parent, const int32_t* keys) noexcept nogil:
        cdef uint64_t state = mix(mix(mix(mix(0, salt.id), salt.variant), salt.adapter), parent)
        cdef uint64_t pair
        cdef int at
        for at in range(BLOCK_TOKENS // 2):
            memcpy(&pair, keys + 2 * at, sizeof(pair))
            state = mix(state, pair)
        return state & self.bucket_mask


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)
