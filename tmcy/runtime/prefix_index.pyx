"""Finds the block that holds given tokens after a given prefix."""

from cython.operator cimport dereference
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy


cdef class PrefixIndex:
    """A trie of full blocks, stored as one hash table.

    Each entry has an identity that is never used again, and names its parent's. A hash only finds
    a candidate: the space, the parent and all the tokens confirm it, so by induction a match has
    the whole prefix in common. The children of a removed entry can no longer be reached.

    Args:
        digest_bits: fewer than 64 makes hashes collide, for tests.
    """

    def __cinit__(self, int blocks, int digest_bits=64):
        self.digest_mask = ~(<uint64_t>0) >> (64 - digest_bits)
        self.entries = <Entry*>calloc(blocks, sizeof(Entry))
        if self.entries == NULL:
            raise MemoryError(f"the host has no room to index {blocks} blocks")
        self.identities.assign(blocks, 0)
        self.blocks.reserve(blocks)  # growing would stall a step

    def __dealloc__(self):
        free(self.entries)

    cdef int follow(self, Chain* chain, const int32_t* keys) noexcept nogil:
        """The block that continues `chain` with one block's `keys`, or -1. A match advances the chain."""
        found = self.blocks.find(self.digest(chain, keys))
        if found == self.blocks.end():
            return -1
        cdef int block = dereference(found).second
        cdef Entry* entry = &self.entries[block]
        if entry.space != chain.space or entry.parent != chain.parent or memcmp(entry.keys, keys, sizeof(entry.keys)):
            return -1
        chain.parent = self.identities[block]
        chain.blocks += 1
        return block

    cdef int extend(self, Chain* chain, const int32_t* keys, int block) except -1 nogil:
        """Advance `chain` over `block`, and enter the block unless another has its place."""
        if self.follow(chain, keys) >= 0:
            return 0
        cdef uint64_t digest = self.digest(chain, keys)
        cdef Entry* entry = &self.entries[block]
        self.last_identity += 1
        if not self.blocks.count(digest):
            self.blocks[digest] = block
            self.identities[block] = self.last_identity
            entry.space, entry.parent, entry.digest = chain.space, chain.parent, digest
            memcpy(entry.keys, keys, sizeof(entry.keys))
        chain.parent = self.last_identity
        chain.blocks += 1
        return 0

    cdef void remove(self, int block) noexcept nogil:
        if self.identities[block]:
            self.blocks.erase(self.entries[block].digest)
            self.identities[block] = 0

    cdef uint64_t digest(self, const Chain* chain, const int32_t* keys) noexcept nogil:
        cdef uint64_t state = mix(mix(0, chain.space), chain.parent)
        cdef uint64_t pair
        cdef int at
        for at in range(BLOCK_TOKENS // 2):
            memcpy(&pair, keys + 2 * at, sizeof(pair))
            state = mix(state, pair)
        return state & self.digest_mask


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)
