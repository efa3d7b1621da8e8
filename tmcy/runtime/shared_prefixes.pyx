"""Finds the blocks that decoding rows have in common (see `tmcy.backend.layouts.SharedPrefixes`)."""

cimport cython
from libc.string cimport memset
from libcpp.algorithm cimport sort

from tmcy.runtime.records cimport BLOCK_TOKENS, SHARED_RUNS_PER_SLOT, SHARED_WAVES, ceil_div, is_decoding

cdef enum:
    NO_RUN = -1
    MIN_RUN_BLOCKS = 2
    MIN_SHARE_BLOCKS = 4
    START_BLOCKS = 4  # starting and ending a work item takes about as long as this many blocks


@cython.final
cdef class SharedPrefixFinder:
    """The rows' block tables form a tree, and each of its edges with several rows below it is a *run*.

    So a system prompt is one run for all rows, and each task after it another for that task's samples.
    A run's rows are cut into tiles and its blocks into shares; a work item is a tile and a share.

    Args:
        group: a cache group of full attention, whose tables speak for all; -1 to find nothing.
        tile_tokens, wave, min_saved_blocks: the backend's `SharingPolicy`.
    """

    def __cinit__(self, int group, int tile_tokens, int wave, int min_saved_blocks):
        self.group, self.tile_tokens, self.wave, self.min_saved_blocks = group, tile_tokens, wave, min_saved_blocks

    cdef int find(self, const ScheduledStep* step, const Sequence* sequences, int slots, int tokens) except -1 nogil:
        """Set `shared_blocks` for rows of up to `tokens`. Returns the number of runs: 0 if they would not pay."""
        cdef const Row* row
        cdef const Sequence* sequence
        cdef int index, full, waves, best = 1
        cdef int64_t saved = 0
        self.members.clear()
        self.runs.clear()
        self.shared_blocks.assign(step.rows.size(), 0)
        self.tile_members = self.tile_tokens // tokens
        if self.group < 0 or self.tile_members < 2 or step.longest_hit < MIN_RUN_BLOCKS:  # only hits share blocks
            return 0
        for index in range(<int>step.rows.size()):
            row = &step.rows[index]
            sequence = &sequences[row.slot]
            full = min(row.position, <int>sequence.keys.size() - 1) // BLOCK_TOKENS  # whatever drafts are kept
            if is_decoding(row) and full >= MIN_RUN_BLOCKS and not sequence.transient:
                self.members.push_back(Member(index, sequence.tables[self.group].blocks.const_data(), full, 0, NO_RUN))
        self.spare_members, self.spare_tiles = SHARED_RUNS_PER_SLOT * slots // tokens, step.rows.size()
        self.branch(0, self.members.size(), 0, NO_RUN)

        for run in self.runs:
            saved += <int64_t>(run.members - run.tiles) * (run.end_block - run.first_block)
        if saved < max(1, self.min_saved_blocks):
            return 0
        for waves in range(2, SHARED_WAVES + 1):
            if self.divide(waves) < self.divide(best):
                best = waves
        self.divide(best)
        for member in self.members:
            if member.last_run != NO_RUN:
                self.shared_blocks[member.row] = self.runs[member.last_run].end_block
        return self.runs.size()

    cdef int most_items(self, int rows) noexcept nogil:
        return rows + SHARED_WAVES * self.wave

    cdef int branch(self, int first, int end, int depth, int parent) except -1 nogil:
        """Members that agree on their first `depth` blocks part ways by the next one."""
        cdef Member* member
        cdef int index
        for index in range(first, end):
            member = &self.members[index]
            member.block = member.blocks[depth] if depth < member.full_blocks else -1 - member.row
            member.last_run = parent
        sort(self.members.begin() + first, self.members.begin() + end, comes_first)
        for index in range(first + 1, end + 1):
            if index == end or self.members[index].block != self.members[first].block:
                if index - first > 1:
                    self.extend(first, index, depth + 1, parent)
                first = index
        return 0

    cdef int extend(self, int first, int end, int depth, int parent) except -1 nogil:
        """Follow members that agree on their first `depth` blocks as far as they all do, and make that a run."""
        cdef int index, count = end - first, tiles = ceil_div(count, self.tile_members)
        cdef int begin = 0 if parent == NO_RUN else self.runs[parent].end_block
        cdef int common = self.members[first].full_blocks
        if count > self.spare_members or tiles > self.spare_tiles:
            return 0
        for index in range(first + 1, end):
            common = common_blocks(&self.members[first], &self.members[index], depth, common)
        if common - begin >= MIN_RUN_BLOCKS:
            self.runs.push_back(Run(first, count, begin, common, parent, tiles, 1, 0))
            self.spare_members, self.spare_tiles = self.spare_members - count, self.spare_tiles - tiles
            parent = self.runs.size() - 1
        return self.branch(first, end, common, parent)

    cdef int64_t divide(self, int waves) noexcept nogil:
        """Give the runs the shares that about fill so many waves. Returns the time that they take, in blocks."""
        cdef Run* run
        cdef int index, blocks, items = 0, longest = 0
        cdef int64_t total = 0
        for each in self.runs:
            total += <int64_t>each.tiles * (each.end_block - each.first_block)
        for index in range(<int>self.runs.size()):
            run = &self.runs[index]
            blocks = run.end_block - run.first_block
            run.shares = max(1, min(<int64_t>blocks * waves * self.wave // total, blocks // MIN_SHARE_BLOCKS))
            if run.parent != NO_RUN:
                run.first_share = self.runs[run.parent].first_share + self.runs[run.parent].shares
            items, longest = items + run.tiles * run.shares, max(longest, ceil_div(blocks, run.shares))
        return <int64_t>ceil_div(items, self.wave) * (longest + START_BLOCKS)

    cdef void write(self, const ScheduledStep* step, SharedWork* work, int32_t* members,
                    SharedPrefix* prefixes) noexcept nogil:
        """Write what `find` found, once the rows have their decode items."""
        cdef const Row* row
        cdef Run* run
        cdef int index, item, share, tile, first, end, blocks, used = 0, records = 0
        memset(work, 0, step.shape.shared_items * sizeof(SharedWork))
        memset(prefixes, 0, step.shape.decode_items * sizeof(SharedPrefix))
        for index in range(<int>self.members.size()):
            row = &step.rows[self.members[index].row]
            members[index] = row.first_item
            if self.members[index].last_run != NO_RUN:
                run = &self.runs[self.members[index].last_run]
                for item in range(row.first_item, row.first_item + row.items):
                    prefixes[item] = SharedPrefix(run.end_block, records, run.first_share + run.shares)
                records += row.count * (run.first_share + run.shares)

        for index in range(<int>self.runs.size()):
            run = &self.runs[index]
            row = &step.rows[self.members[run.first_member].row]
            blocks = run.end_block - run.first_block
            for share in range(run.shares):
                for tile in range(run.tiles):
                    first, end = run.members * tile // run.tiles, run.members * (tile + 1) // run.tiles
                    work[used] = SharedWork(
                        first_member=run.first_member + first, members=end - first, table=row.table,
                        first_block=run.first_block + blocks * share // run.shares,
                        end_block=run.first_block + blocks * (share + 1) // run.shares, share=run.first_share + share,
                    )
                    used += 1
        sort(work, work + used, is_longer)


cdef int common_blocks(const Member* one, const Member* other, int least, int most) noexcept nogil:
    """How many first blocks they have in common, within those bounds. Equal blocks follow equal tokens."""
    cdef int middle
    most = min(most, other.full_blocks)
    while least < most:
        middle = (least + most + 1) // 2
        if one.blocks[middle - 1] == other.blocks[middle - 1]:
            least = middle
        else:
            most = middle - 1
    return least


cdef bint comes_first(const Member& one, const Member& other) noexcept nogil:
    return one.block < other.block or (one.block == other.block and one.row < other.row)


cdef bint is_longer(const SharedWork& one, const SharedWork& other) noexcept nogil:
    return one.end_block - one.first_block > other.end_block - other.first_block
