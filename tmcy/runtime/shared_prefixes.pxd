cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from tmcy.runtime.records cimport Row, ScheduledStep, Sequence, SharedPrefix, SharedWork


# A decoding row that may have blocks in common with others.
cdef struct Member:
    int row
    const int32_t* blocks
    int full_blocks
    int block  # at the depth that it is being sorted by
    int last_run  # the deepest that it belongs to, or -1


# Adjacent members, and the blocks that they all have after those of the `parent` run.
cdef struct Run:
    int first_member, members
    int first_block, end_block
    int parent
    int tiles, shares
    int first_share  # counts the shares of the runs before it


@cython.final
cdef class SharedPrefixFinder:
    cdef int group, tile_tokens, wave, min_saved_blocks
    cdef int tile_members, spare_members, spare_tiles
    cdef vector[Member] members
    cdef vector[Run] runs
    cdef vector[int] shared_blocks  # by row

    cdef int find(self, const ScheduledStep* step, const Sequence* sequences, int slots, int tokens) except -1 nogil
    cdef int most_items(self, int rows) noexcept nogil
    cdef int branch(self, int first, int end, int depth, int parent) except -1 nogil
    cdef int extend(self, int first, int end, int depth, int parent) except -1 nogil
    cdef int64_t divide(self, int waves) noexcept nogil
    cdef void write(self, const ScheduledStep* step, SharedWork* work, int32_t* members,
                    SharedPrefix* prefixes) noexcept nogil
