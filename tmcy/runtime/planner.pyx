"""Writes a scheduled step as the arrays that kernels read (see `tmcy.backend.layouts.StepPlan`)."""

from libc.limits cimport INT_MAX
from libc.string cimport memcpy, memset

from tmcy.runtime.records cimport BLOCK_TOKENS, PADDING, PREFILL_TILE, Chunk, Sequence, ceil_div


cdef class Planner:
    """Packs a plan into one buffer, with the block tables last, so that one copy sends what is used.

    A step that can be a graph is padded to a bucket. Where the arrays lie depends only on the
    step's `Shape`, so a graph finds them again.

    Attributes:
        capacity: the int32s that the largest plan takes.
    """

    def __cinit__(self, BatchTable table not None, int max_tokens, int max_length, int items, int min_blocks,
                  int max_graph_tokens=512):
        """`items` and `min_blocks` are the backend's `SplitPolicy`.

        A step with prompts in it is a graph only up to `max_graph_tokens`.
        """
        self.table = table
        self.max_graph_tokens = max_graph_tokens
        self.max_tokens, self.max_rows = max_tokens, table.sequences.size()
        self.split_items, self.split_min_blocks = items, min_blocks
        cdef Shape largest = Shape(max_tokens, self.max_rows + items, most_tiles(self, max_tokens), self.max_rows)
        self.capacity = lay_out(largest).blocks + <size_t>self.max_rows * ceil_div(max_length, BLOCK_TOKENS)

    @staticmethod
    def views(buffer, int tokens, int decode_items, int prefill_items, int samples):
        """The five arrays of a plan of that shape, in a one-dimensional host or device buffer."""
        cdef Layout at = lay_out(Shape(tokens, decode_items, prefill_items, samples))
        return (
            buffer[: 3 * tokens].reshape(tokens, 3),
            buffer[at.decode_work : at.decode_work + 6 * decode_items].reshape(decode_items, 6),
            buffer[at.prefill_work : at.prefill_work + 4 * prefill_items].reshape(prefill_items, 4),
            buffer[at.blocks :],
            buffer[at.samples : at.samples + 4 * samples].reshape(samples, 4),
        )

    cdef int64_t pack(self, Step* step, int32_t* plan) except -1 nogil:
        """Choose the step's shape, write its plan, and return how many int32s that took."""
        cdef int items = self.divide(step)
        step.eager = step.patched or (step.tokens > self.max_graph_tokens and not self.tiles.empty())
        step.shape = Shape(step.tokens, items, self.tiles.size(), step.samples) if step.eager else self.bucket(step)
        cdef Layout at = lay_out(step.shape)
        self.write_work(step.shape, plan + at.decode_work, plan + at.prefill_work)

        cdef int32_t* token = plan
        cdef int32_t* sample = plan + at.samples
        cdef int32_t* table = plan + at.blocks
        cdef Sequence* sequence
        cdef Chunk chunk
        cdef int position, end, blocks
        for chunk in step.chunks:
            sequence = &self.table.sequences[chunk.slot]
            end = chunk.position + chunk.count
            for position in range(chunk.position, end):
                token = put3(token, chunk.slot, position, max(sequence.prompt_length, position + 1))
            if chunk.sample >= 0:
                sample = put4(sample, chunk.token + chunk.count - 1, chunk.slot, end, chunk.logprobs_at)
            blocks = ceil_div(end, BLOCK_TOKENS)
            memcpy(table, sequence.blocks.data(), blocks * sizeof(int32_t))
            table += blocks
        for _ in range(step.tokens, step.shape.tokens):
            token = put3(token, PADDING, 0, 1)
        for _ in range(step.samples, step.shape.samples):
            sample = put4(sample, 0, PADDING, 0, 0)
        return table - plan

    cdef int divide(self, Step* step) except -1 nogil:
        """Cut the step's attention into work items. Returns the number of decode items."""
        cdef Chunk chunk
        cdef int table = 0, items = 0
        cdef int64_t total = 0, claim
        cdef int blocks, tile, start, count
        self.decodes.clear()
        self.tiles.clear()
        for chunk in step.chunks:
            blocks = ceil_div(chunk.position + chunk.count, BLOCK_TOKENS)
            if chunk.count == 1:
                self.decodes.push_back(Work(blocks, chunk.token, chunk.position, table, 1))
                total += blocks
            else:
                for tile in range(ceil_div(chunk.count, PREFILL_TILE)):
                    start = tile * PREFILL_TILE
                    count = min(<int>PREFILL_TILE, chunk.count - start)
                    self.tiles.push_back(
                        Work(chunk.position + start + count, chunk.token + start, chunk.position + start, table, count)
                    )
            table += blocks

        cdef Work* work
        cdef size_t index
        for index in range(self.decodes.size()):
            work = &self.decodes[index]
            claim = <int64_t>work.weight * self.split_items
            if claim >= 2 * total:  # in a large batch hardly any is, which saves the divisions
                work.size = min(claim // total, ceil_div(work.weight, self.split_min_blocks))
                work.weight = ceil_div(work.weight, work.size)
            items += work.size
        return items

    cdef Shape bucket(self, Step* step) noexcept nogil:
        """The shape of the graph that runs the step. Decoding gets close buckets; mixed steps get few.

        Both kinds have a bucket of 96 tokens, the most for which FP8 weights meet 16-bit activations.
        """
        cdef int tokens, rows, tiles
        if self.tiles.empty():
            tokens = rows = min(decode_bucket(step.tokens), self.max_rows)
            tiles = 0
        else:
            tokens = min(mixed_bucket(step.tokens), self.max_tokens)
            if tokens <= 512:
                rows, tiles = grown(8, 4, step.chunks.size()), grown(1, 4, self.tiles.size())
            else:  # spare rows and tiles cost such a step little, and every graph takes memory
                rows, tiles = grown(16, 16, step.chunks.size()), grown(32, 16, self.tiles.size())
            rows, tiles = min(rows, self.max_rows, tokens), min(tiles, most_tiles(self, tokens))
        cdef int items = 0 if self.decodes.empty() else rows + self.split_items
        return Shape(tokens, items, tiles, rows if step.samples else 0)

    cdef int write_work(self, Shape shape, int32_t* decode_work, int32_t* prefill_work) except -1 nogil:
        cdef Work* work
        cdef int index, split
        memset(decode_work, 0, shape.decode_items * 6 * sizeof(int32_t))
        memset(prefill_work, 0, shape.prefill_items * 4 * sizeof(int32_t))
        self.rank(self.decodes)
        for index in self.order:
            work = &self.decodes[index]
            for split in range(work.size):
                decode_work[4], decode_work[5] = work.size, 1
                decode_work = put4(decode_work, work.token, work.position, work.table, split) + 2
        self.rank(self.tiles)
        for index in self.order:
            work = &self.tiles[index]
            prefill_work = put4(prefill_work, work.token, work.position, work.table, work.size)
        return 0

    cdef int rank(self, vector[Work]& items) except -1 nogil:
        """Fill `order` with the items' indices, heaviest first, by a counting sort."""
        cdef int heaviest = 0, lightest = INT_MAX
        cdef size_t index
        cdef int* place
        self.order.resize(items.size())
        if items.empty():
            return 0
        for index in range(items.size()):
            heaviest, lightest = max(heaviest, items[index].weight), min(lightest, items[index].weight)
        self.places.assign(heaviest - lightest + 2, 0)
        for index in range(items.size()):
            self.places[heaviest - items[index].weight + 1] += 1
        for index in range(1, self.places.size()):
            self.places[index] += self.places[index - 1]
        for index in range(items.size()):
            place = &self.places[heaviest - items[index].weight]
            self.order[place[0]] = index
            place[0] += 1
        return 0


cdef Layout lay_out(Shape shape) noexcept nogil:
    """Each array starts on a 16-byte boundary."""
    cdef Layout at
    at.decode_work = round_up(3 * shape.tokens, 4)
    at.prefill_work = at.decode_work + round_up(6 * shape.decode_items, 4)
    at.samples = at.prefill_work + 4 * shape.prefill_items
    at.blocks = at.samples + 4 * shape.samples
    return at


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


cdef inline int32_t* put3(int32_t* record, int first, int second, int third) noexcept nogil:
    record[0], record[1], record[2] = first, second, third
    return record + 3


cdef inline int32_t* put4(int32_t* record, int first, int second, int third, int fourth) noexcept nogil:
    record[0], record[1], record[2], record[3] = first, second, third, fourth
    return record + 4
