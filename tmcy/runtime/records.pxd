# The plain records that the runtime's types pass to each other.

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

# Up to `Logprob`, these mirror tmcy.backend.layouts, which describes them. A test compares every field.

cdef enum:
    BLOCK_TOKENS = 64
    PREFILL_TILE = 128
    PADDING = -1
    MAX_DRAFTS = 15
    SHARED_WAVES = 3
    SHARED_RUNS_PER_SLOT = 4


cdef struct Row:
    int32_t slot, token, count, position, follows, rope_length, sample, samples, logprobs_at, table, first_item, items


cdef struct Token:
    int32_t slot, position, rope_length


cdef struct DecodeWork:
    int32_t token, position, table, split, splits, count


cdef struct PrefillWork:
    int32_t token, position, table, count


cdef struct SharedWork:
    int32_t first_member, members, table, first_block, end_block, share


cdef struct SharedPrefix:
    int32_t blocks, first_record, shares


cdef struct RecurrentWork:
    int32_t token, position, table, count, first_chunk, sample


cdef struct Sample:
    int32_t token, slot, length, logprobs_at


cdef struct SampledToken:
    int32_t token, outcome


cdef struct Logprob:
    int32_t token
    float value


# One sequence's blocks in one cache group. Entry i is for positions 64 i .. 64 i + 63.
cdef struct BlockTable:
    vector[int32_t] blocks
    int first_held  # the entries before this have been given up
    int cached  # the entries before this have been offered to the prefix tree


# Sequences share cached blocks only if all fields agree. See tmcy.core.request.CacheSalt.
cdef struct Salt:
    int64_t id
    int64_t variant
    int64_t adapter


# A request, from ADD to DEL. The device's length for its slot is between keys.size() and that plus `pending`.
cdef struct Sequence:
    void* progress  # a borrowed Progress
    vector[int32_t] keys  # one for each token that the host has seen: the prompt's, then the accepted ids
    int prompt_length
    int max_length
    int rope_length  # see Row
    int recompute_past  # on growing past this length it starts again, as `later_variant`; INT_MAX for never
    int64_t later_variant
    int64_t priority
    int64_t due  # its place among prompts of its priority, on the scheduler's count of prefilled tokens; -1 at first
    bint interrupts  # it arrived while others were streaming
    bint waited_for_twin
    int pending  # the most tokens that the steps in flight can add
    int rows_in_flight
    int64_t last_step  # the slot is in use until this step has been read
    int ending  # an Ending; 0 while it runs

    bint plain  # it wants only its tokens: no logprobs, rules, grammar, adapter, eager rows or outputs
    int logprobs  # entries for each sampled token
    bint processed
    bint guided
    int drafts  # how many its latest step leaves after its newest token
    int eager_until  # see RequestSpec.eager_until
    int outputs_from  # the caller still wants outputs for these positions
    int outputs_until

    bint running  # it holds blocks: false until it starts, and after preemption
    int computed  # the most positions that its blocks hold when the steps in flight have run
    int reserved  # positions that its tables have room for
    int settled  # how many full blocks it had when it last cached and trimmed them
    vector[BlockTable] tables  # by cache group
    vector[int32_t] path  # the prefix tree's node for each of its first full blocks
    int matched  # the full blocks of its tokens that the prefix tree knew when it started
    Salt salt
    bint transient  # its salt ends with it
    bint left_blocks  # its salt may have cached blocks that it does not hold


# The sizes that a step's kernels are launched with: exact, or those of a graph.
cdef struct Shape:
    int rows
    int tokens
    int decode_items
    int prefill_items
    int shared_items
    int samples
    int query_tokens  # the most in a decoding row


cdef struct BlockCopy:
    int source, target


cdef struct ScheduledStep:
    vector[Row] rows
    vector[BlockCopy] copies  # made in this order, before its kernels
    int tokens
    int samples
    int logprob_entries
    int longest_hit  # the most blocks that one of its sequences found in the prefix tree
    bint processed  # some row's logits are changed before sampling
    bint guided
    bint has_eager_rows
    bint has_outputs
    bint has_adapters
    int drafts  # how many it leaves for each sequence, and the most that it verifies for one
    int lookahead  # the positions beyond each row that its drafter may write
    bint eager  # it is launched from Python, not replayed as a graph
    Shape shape


# By their place in a row: the drafts that were compared with a sample, and those that equalled it.
cdef struct DraftTally:
    int tried[MAX_DRAFTS]
    int kept[MAX_DRAFTS]


cdef inline int ceil_div(int count, int size) noexcept nogil:
    return <int>((<unsigned>count + size - 1) // <unsigned>size)


cdef inline int upper_length(const Sequence* sequence) noexcept nogil:
    """Its length if every token in flight is accepted."""
    return <int>sequence.keys.size() + sequence.pending


cdef inline int full_blocks(const Sequence* sequence) noexcept nogil:
    """How many of its blocks are computed in full, of tokens that the host knows."""
    return min(sequence.computed, <int>sequence.keys.size()) // BLOCK_TOKENS


cdef inline int cache_end(const Sequence* sequence, int end, int lookahead) noexcept nogil:
    """How far a sequence's tables must reach in a step that computes it up to `end`."""
    return min(end + lookahead, sequence.max_length)


cdef inline int certain_end(const Row* row) noexcept nogil:
    """The position after a row's tokens, without its drafts."""
    return row.position + row.count - max(0, row.samples - 1)


cdef inline bint is_decoding(const Row* row) noexcept nogil:
    """Whether the row is one token, or a token and its drafts."""
    return row.count == 1 or row.samples > 1
