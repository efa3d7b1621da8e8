# The plain records that the runtime's types pass to each other.

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector


# These three mirror tmcy.backend.layouts.
cdef enum:
    BLOCK_TOKENS = 64
    PREFILL_TILE = 128
    PADDING = -1


# The part of a sequence that one step computes.
cdef struct Chunk:
    int slot
    int token  # its first token's index in the step
    int position
    int count
    int tapped  # from this position on, the caller still wants outputs
    int sample  # its row of logits, or -1 if it draws nothing
    int logprobs_at


# Where a sequence's full blocks stand in the prefix index.
cdef struct Chain:
    int64_t space  # blocks are shared only within a space
    int64_t parent  # the identity of the last block linked, or a negative root
    int blocks  # how many are linked


# A request, from ADD to DEL. Its counts include the steps in flight.
cdef struct Sequence:
    void* progress  # a borrowed Progress
    vector[int32_t] keys  # an identity for each token that the host has seen
    vector[int32_t] blocks  # empty until it starts, and after preemption
    Chain chain
    int64_t root
    int prompt_length
    int max_length
    int length  # the prompt and the draws
    int computed  # positions with keys and values in `blocks`
    int patched_until  # positions before this may have embeddings from the caller
    int tapped_from  # the caller still wants outputs for these positions
    int tapped_until
    int logprobs  # entries for each draw
    bint processed
    bint guided
    bint transient  # its space ends with it
    bint scattered  # its space may have cached blocks that it does not hold
    bint spent  # its last step has been scheduled
    int ending  # an Ending; 0 while it runs
    int64_t last_step  # the slot is in use until this step has been read


# The sizes that a step's kernels are launched with: exact, or those of a graph.
cdef struct Shape:
    int tokens
    int decode_items
    int prefill_items
    int samples


cdef struct Step:
    vector[Chunk] chunks
    int tokens
    int samples
    int logprob_entries
    bint processed  # some row's logits are changed before sampling
    bint guided
    bint patched  # some row brings embeddings
    bint tapped  # some row takes outputs
    bint eager
    Shape shape


cdef inline int ceil_div(int count, int size) noexcept nogil:
    return <int>((<unsigned>count + size - 1) // <unsigned>size)
