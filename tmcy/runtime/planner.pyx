"""Writes a scheduled step as the arrays that kernels read (see `tmcy.backend.layouts.StepPlan`)."""

cimport cython
from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from tmcy.runtime.records cimport (
    BLOCK_TOKENS, PADDING, PREFILL_TILE, Sample, Sequence, SharedPrefix, SharedWork, Token, cache_end, ceil_div,
    is_decoding,
)
from tmcy.runtime.vectors cimport appended

cdef enum:
    # The driver writes an upload of up to 24 KiB into its command stream, at about 0.2 µs a KiB. It leaves a larger
    # one to the copy engine, for less than 2 µs.
    DMA_BYTES = 24 * 1024 + 16
    MIN_PADDED_BYTES = 8 * 1024


@cython.final
cdef class Planner:
    """Packs a plan into one buffer, with the block tables last, so that only what is used goes up.

    A step that can be a graph is padded to a bucket. Where the arrays lie depends only on the
    step's `Shape`, so a graph finds them again.

    Args:
        groups: the cache groups. Each has its own block tables, at the same offsets.
        recurrent: which of the groups are recurrent. Their tables hold only the entries that a step uses, and
            come before the others, so that however many there are, they go up in the plan's first copy.
        window: the most positions that a token sees in any group, or 0 for all.
        split_items, split_min_blocks: the backend's `SplitPolicy`.
        max_graph_tokens: a step with prompts in it is a graph up to this size. A larger one is not worth padding,
            but up to four times the size it is a graph if the steps before it had just as many tokens.

    Attributes:
        nbytes: what the largest plan takes.
    """

    def __cinit__(
        self,
        PersistentBatch batch not None,
        SharedPrefixFinder sharing not None,
        *,
        int groups,
        int window,
        int max_tokens,
        int max_samples,
        int max_length,
        int split_items,
        int split_min_blocks,
        int max_graph_tokens,
        recurrent=(),
    ):
        cdef int rows = batch.sequences.size()
        self.batch, self.sharing, self.recurrent = batch, sharing, sorted(recurrent)
        self.paged = sorted(set(range(groups)) - set(recurrent))
        self.seen_blocks = ceil_div(window, BLOCK_TOKENS) + 1 if window else INT_MAX
        self.max_rows, self.max_tokens, self.max_samples = rows, max_tokens, max_samples
        self.split_items, self.split_min_blocks, self.max_graph_tokens = split_items, split_min_blocks, max_graph_tokens
        self.table_bytes = aligned(<size_t>rows * ceil_div(max_length, BLOCK_TOKENS) * sizeof(int32_t))
        cdef Shape largest = Shape(
            rows, max_tokens, rows + split_items, most_tiles(self, max_tokens), sharing.most_items(rows), max_samples, 1
        )
        self.nbytes = lay_out(largest, self.recurrent.size()).block_tables + self.paged.size() * self.table_bytes

    def bind(self, mirrors):
        """Take a `Mirror` of `nbytes` for each phase."""
        self.mirrors = list(mirrors)
        for mirror in self.mirrors:
            self.host.push_back(mirror.host.ctypes.data)
            self.host_address.push_back(mirror.host_address)
            self.device_address.push_back(mirror.device_address)

    def arrays(self, int phase, dict shape):
        """A plan's int32 device arrays by name, with a record in each row.

        "block_tables" has one for each group, and "shared" the three of `SharedPrefixes`, or none.
        """
        cdef Shape sizes = shape
        cdef PlanOffsets at = lay_out(sizes, self.recurrent.size())
        buffer = self.mirrors[phase].device

        def view(offset, count, record_bytes):
            return buffer[offset // 4 : (offset + count * record_bytes) // 4].reshape(count, record_bytes // 4)

        work_items = sizes.rows if self.recurrent.size() else 0
        start = at.recurrent_work + work_items * sizeof(RecurrentWork)
        tables = dict(zip(self.recurrent, view(start, self.recurrent.size(), 4 * state_entries(sizes))))
        tables.update(zip(self.paged, view(at.block_tables, self.paged.size(), self.table_bytes)))
        shared = [] if not sizes.shared_items else [
            view(at.shared_work, sizes.shared_items, sizeof(SharedWork)),
            view(at.shared_members, sizes.rows, sizeof(int32_t)).reshape(-1),
            view(at.shared_prefixes, sizes.decode_items, sizeof(SharedPrefix)),
        ]
        return {
            "tokens": view(at.tokens, sizes.tokens, sizeof(Token)),
            "samples": view(at.samples, sizes.samples, sizeof(Sample)),
            "rows": view(at.rows, sizes.rows + 1, sizeof(Row)),
            "decode_work": view(at.decode_work, sizes.decode_items, sizeof(DecodeWork)),
            "prefill_work": view(at.prefill_work, sizes.prefill_items, sizeof(PrefillWork)),
            "shared": shared,
            "recurrent_work": view(at.recurrent_work, work_items, sizeof(RecurrentWork)),
            "block_tables": [tables[group] for group in range(len(tables))],
        }

    cdef int pack(self, Phase phase) except -1 nogil:
        """Choose the step's shape, write its plan, and add that to the phase's uploads."""
        cdef ScheduledStep* step = &phase.step
        self.divide(step)
        self.repeats, self.last_tokens = self.repeats + 1 if step.tokens == self.last_tokens else 0, step.tokens
        cdef int most_tokens = self.max_graph_tokens * (4 if self.repeats >= 2 else 1)
        step.eager = step.has_eager_rows or (step.tokens > most_tokens and not self.tiles.empty())
        if not step.eager:
            step.shape = self.bucket(step.shape)

        cdef PlanOffsets at = lay_out(step.shape, self.recurrent.size())
        cdef uintptr_t plan = self.host[phase.index]
        cdef uintptr_t source = self.host_address[phase.index], target = self.device_address[phase.index]
        cdef size_t start, used
        cdef int group
        cdef RecurrentWork* work = <RecurrentWork*>(plan + at.recurrent_work)
        self.write_decode_work(step, <DecodeWork*>(plan + at.decode_work))
        self.write_prefill_work(step, <PrefillWork*>(plan + at.prefill_work))
        self.write_rows(step, <Row*>(plan + at.rows))
        if step.shape.shared_items:
            self.sharing.write(
                step, <SharedWork*>(plan + at.shared_work), <int32_t*>(plan + at.shared_members),
                <SharedPrefix*>(plan + at.shared_prefixes),
            )
        if self.recurrent.size():
            self.write_recurrent_work(step, work, <int32_t*>(work + step.shape.rows))
        phase.uploads.c_add(target + at.rows, source + at.rows, at.block_tables - at.rows)
        start = at.block_tables
        for group in self.paged:
            used = self.write_tables(step, group, <int32_t*>(plan + start))
            if start == at.block_tables and start - at.rows >= MIN_PADDED_BYTES and start - at.rows + used < DMA_BYTES:
                used = min(DMA_BYTES - (start - at.rows), self.table_bytes)
            phase.uploads.c_add(target + start, source + start, used)
            start += self.table_bytes
        return 0

    cdef int divide(self, ScheduledStep* step) except -1 nogil:
        """Cut the step's attention into tasks, and give it its exact shape."""
        cdef Row* row
        cdef AttentionTask* task
        cdef int index, blocks, tile, offset, end, table = 0, items = 0, shared_items = 0
        cdef int query_tokens = 1 + step.drafts if verifies_drafts(step) else 1
        cdef int64_t total = 0, claim
        if self.sharing.find(step, self.batch.sequences.data(), self.max_rows, query_tokens):
            shared_items = self.sharing.most_items(step.rows.size())
        self.decodes.clear()
        self.tiles.clear()
        for index in range(<int>step.rows.size()):
            row = &step.rows[index]
            blocks = ceil_div(row.position + row.count, BLOCK_TOKENS) - self.sharing.shared_blocks[index]
            if is_decoding(row):
                task = appended(self.decodes)
                task[0] = AttentionTask(min(blocks, self.seen_blocks), index, 0)
                total += task.weight
            else:
                for tile in range(ceil_div(row.count, PREFILL_TILE)):
                    offset = tile * PREFILL_TILE
                    end = row.position + min(offset + <int>PREFILL_TILE, row.count)
                    task = appended(self.tiles)
                    task[0] = AttentionTask(end, index, offset)
            row.table = table
            table += self.table_entries(step, row)

        for index in range(<int>self.decodes.size()):
            task = &self.decodes[index]
            row = &step.rows[task.row]
            row.items = 1
            claim = <int64_t>task.weight * self.split_items
            if claim >= 2 * total:  # in a large batch hardly any is, which saves the divisions
                row.items = min(claim // total, ceil_div(task.weight, self.split_min_blocks))
                task.weight = ceil_div(task.weight, row.items)
            items += row.items
        step.shape = Shape(
            step.rows.size(), step.tokens, items, self.tiles.size(), shared_items, step.samples, query_tokens
        )
        return 0

    cdef Shape bucket(self, Shape exact) noexcept nogil:
        """The shape of the graph that runs the step. Decoding gets close buckets; mixed steps get few.

        Both kinds have a bucket of 96 tokens, the most for which FP8 weights meet 16-bit activations.
        """
        cdef int tokens, rows, tiles = 0
        cdef bint padded = exact.tokens <= self.max_graph_tokens
        if not exact.prefill_items:
            rows = min(decode_bucket(exact.rows), self.max_rows)
            tokens = min(rows * exact.query_tokens, self.max_samples)
        else:
            tokens = min(mixed_bucket(exact.tokens), self.max_tokens) if padded else exact.tokens
            if tokens <= 512:
                rows, tiles = grown(8, 4, exact.rows), grown(1, 4, exact.prefill_items)
            else:  # spare rows and tiles cost such a step little, and every graph takes memory
                rows, tiles = grown(16, 16, exact.rows), grown(32, 16, exact.prefill_items)
            rows, tiles = min(rows, self.max_rows, tokens), min(tiles, most_tiles(self, tokens))
        cdef int items = rows + self.split_items if exact.decode_items else 0
        cdef int samples = min(rows * exact.query_tokens, self.max_samples, tokens) if exact.samples else 0
        cdef int shared_items = self.sharing.most_items(rows) if exact.shared_items else 0
        return Shape(rows, tokens, items, tiles, shared_items, samples, exact.query_tokens)

    cdef Shape bucket_below(self, Shape shape) noexcept nogil:
        """The next bucket down from a decode step's, which has more than one row."""
        cdef int rows = shape.rows
        while decode_bucket(shape.rows) >= rows:
            shape.rows -= 1
        return self.bucket(shape)

    cdef int write_decode_work(self, ScheduledStep* step, DecodeWork* items) except -1 nogil:
        cdef AttentionTask* task
        cdef Row* row
        cdef int index, split, used = 0
        self.rank(self.decodes)
        for index in self.order:
            task = &self.decodes[index]
            row = &step.rows[task.row]
            row.first_item = used
            for split in range(row.items):
                items[used] = DecodeWork(row.token, row.position, row.table, split, row.items, row.count)
                used += 1
        memset(items + used, 0, (step.shape.decode_items - used) * sizeof(DecodeWork))
        return 0

    cdef int write_prefill_work(self, ScheduledStep* step, PrefillWork* items) except -1 nogil:
        cdef AttentionTask* task
        cdef Row* row
        cdef int index, count, used = 0
        self.rank(self.tiles)
        for index in self.order:
            task = &self.tiles[index]
            row = &step.rows[task.row]
            count = min(<int>PREFILL_TILE, row.count - task.offset)
            items[used] = PrefillWork(row.token + task.offset, row.position + task.offset, row.table, count)
            used += 1
        memset(items + used, 0, (step.shape.prefill_items - used) * sizeof(PrefillWork))
        return 0

    cdef void write_recurrent_work(self, ScheduledStep* step, RecurrentWork* items, int32_t* tables) noexcept nogil:
        """Write an item for each row, and each recurrent group's table."""
        cdef Row* row
        cdef Sequence* sequence
        cdef const int32_t* blocks
        cdef size_t index, group, stride = state_entries(step.shape)
        cdef int decoding, earliest, first, end, entry, used = 0, entries = 0, chunks = 0
        for decoding in range(2):
            for index in range(step.rows.size()):
                row = &step.rows[index]
                if is_decoding(row) != decoding:
                    continue
                sequence = &self.batch.sequences[row.slot]
                earliest = min(row.position, <int>sequence.keys.size() - 1)  # if no draft in flight is kept
                first, end = max(0, earliest - 1) // BLOCK_TOKENS, ceil_div(row.position + row.count, BLOCK_TOKENS)
                items[used] = RecurrentWork(
                    row.token, row.position, entries - first, row.count, chunks, row.sample if decoding else -1
                )
                for group in range(self.recurrent.size()):
                    blocks = sequence.tables[self.recurrent[group]].blocks.data()
                    for entry in range(first, end):
                        tables[group * stride + entries + entry - first] = blocks[entry]
                used, entries = used + 1, entries + end - first
                chunks += 0 if decoding else end - row.position // BLOCK_TOKENS
        for index in range(<size_t>used, <size_t>step.shape.rows):
            items[index] = RecurrentWork(0, 0, 0, 0, chunks, 0)

    cdef void write_rows(self, ScheduledStep* step, Row* rows) noexcept nogil:
        """The step's rows, then one that covers the bucket's spare tokens and samples, then empty ones."""
        cdef size_t used = step.rows.size()
        cdef int tokens = step.shape.tokens - step.tokens, samples = step.shape.samples - step.samples
        memcpy(rows, step.rows.data(), used * sizeof(Row))
        rows[used] = Row(PADDING, step.tokens, tokens, 0, False, 0, step.samples, samples, 0, 0, 0, 0)
        memset(rows + used + 1, 0, (step.shape.rows - used) * sizeof(Row))

    cdef size_t write_tables(self, ScheduledStep* step, int group, int32_t* tables) noexcept nogil:
        """Write the rows' block tables back to back, and return their bytes."""
        cdef size_t index, entries, used = 0
        cdef Row* row
        for index in range(step.rows.size()):
            row = &step.rows[index]
            entries = self.table_entries(step, row)
            memcpy(tables + used, self.batch.sequences[row.slot].tables[group].blocks.data(), entries * sizeof(int32_t))
            used += entries
        return used * sizeof(int32_t)

    cdef inline int table_entries(self, const ScheduledStep* step, const Row* row) noexcept nogil:
        cdef int end = row.position + row.count
        if step.lookahead:
            end = cache_end(&self.batch.sequences[row.slot], end, step.lookahead)
        return ceil_div(end, BLOCK_TOKENS)

    cdef int rank(self, vector[AttentionTask]& tasks) except -1 nogil:
        """Fill `order` with the tasks' indices, heaviest first, by a counting sort."""
        cdef int heaviest = 0, lightest = INT_MAX
        cdef size_t index
        cdef int* place
        self.order.resize(tasks.size())
        if tasks.empty():
            return 0
        for index in range(tasks.size()):
            heaviest, lightest = max(heaviest, tasks[index].weight), min(lightest, tasks[index].weight)
        self.places.assign(heaviest - lightest + 2, 0)
        for index in range(tasks.size()):
            self.places[heaviest - tasks[index].weight + 1] += 1
        for index in range(1, self.places.size()):
            self.places[index] += self.places[index - 1]
        for index in range(tasks.size()):
            place = &self.places[heaviest - tasks[index].weight]
            self.order[place[0]] = index
            place[0] += 1
        return 0


cdef PlanOffsets lay_out(Shape shape, size_t recurrent_groups) noexcept nogil:
    cdef PlanOffsets at
    at.tokens = 0
    at.samples = at.tokens + aligned(shape.tokens * sizeof(Token))
    at.rows = at.samples + aligned(shape.samples * sizeof(Sample))
    at.decode_work = at.rows + aligned((shape.rows + 1) * sizeof(Row))
    at.prefill_work = at.decode_work + aligned(shape.decode_items * sizeof(DecodeWork))
    at.recurrent_work = at.shared_work = at.prefill_work + aligned(shape.prefill_items * sizeof(PrefillWork))
    at.shared_members = at.shared_work + aligned(shape.shared_items * sizeof(SharedWork))
    at.shared_prefixes = at.shared_members + aligned(shape.rows * sizeof(int32_t))
    if shape.shared_items:
        at.recurrent_work = at.shared_prefixes + aligned(shape.decode_items * sizeof(SharedPrefix))
    at.block_tables = at.recurrent_work
    if recurrent_groups:  # their tables follow their work
        at.block_tables += aligned(shape.rows * sizeof(RecurrentWork) + recurrent_groups * 4 * state_entries(shape))
    return at


cdef bint verifies_drafts(const ScheduledStep* step) noexcept nogil:
    cdef size_t index
    for index in range(step.rows.size() if step.drafts else 0):
        if step.rows[index].samples > 1:
            return True
    return False


cdef inline size_t state_entries(Shape shape) noexcept nogil:
    """The most entries of a recurrent group that a step uses."""
    return 2 * shape.rows + shape.tokens // BLOCK_TOKENS


cdef int most_tiles(Planner planner, int tokens) noexcept nogil:
    return min(planner.max_rows, tokens) + tokens // PREFILL_TILE


cdef int decode_bucket(int rows) noexcept nogil:
    """1, 2, 4, 8, then steps of 8 to 32, of 16 to 128, of 32 to 256, and of 64."""
    if rows <= 8:
        return grown(1, 2, rows)
    return round_up(rows, 8 if rows <= 32 else 16 if rows <= 128 else 32 if rows <= 256 else 64)


cdef int mixed_bucket(int tokens) noexcept nogil:
    """16, then steps of 32 to 128, and of 64 to 512. After that, four steps to each doubling."""
    return round_up(tokens, 16 if tokens <= 16 else 32 if tokens <= 128 else grown(512, 2, tokens) // 8)


cdef int grown(int size, int factor, int least) noexcept nogil:
    while size < least:
        size *= factor
    return size


cdef inline int round_up(int count, int size) noexcept nogil:
    return ceil_div(count, size) * size


cdef inline size_t aligned(size_t nbytes) noexcept nogil:
    return (nbytes + 15) // 16 * 16
