"""The requests that have a slot."""

from libc.limits cimport INT_MAX
from libc.stdint cimport int32_t

from tmcy.runtime.progress cimport Progress


cdef class BatchTable:
    """One `Sequence` for each slot. `order` lists the slots in use, oldest request first.

    A request keeps its slot through preemption, so its state on the device never moves.
    """

    def __cinit__(self, int slots):
        cdef int slot
        self.sequences.resize(slots)
        self.order.reserve(slots)
        for slot in reversed(range(slots)):
            self.vacant.push_back(slot)

    @property
    def vacancies(self):
        return self.vacant.size()

    def add(
        self,
        Progress progress not None,
        const int32_t[::1] keys not None,
        *,
        int max_length,
        int64_t space=0,
        int variant=0,
        bint transient=False,
        bint resumed=False,
        int logprobs=0,
        bint processed=False,
        bint guided=False,
        int patched_until=0,
        int tapped_from=INT_MAX,
        int tapped_until=0,
    ):
        """Give a request a slot, and return it. The next step counts as using the slot.

        Args:
            keys: an identity for each token of the prompt. Equal keys must mean equal inputs.
            max_length: the length at which it ends; the prompt's, to draw nothing.
            space, variant: it shares blocks only with sequences that agree on both.
            transient: free the space's blocks when it ends.
            resumed: earlier requests may have left blocks in the space.
            logprobs: the entries that each draw writes.
            processed, guided: whether its logits are processed, and masked by a grammar.
            patched_until: the end of its last input embedding.
            tapped_from, tapped_until: the positions whose outputs the caller wants.
        """
        if self.vacant.empty():
            raise IndexError("every slot is taken")
        if not 0 < keys.shape[0] <= max_length:
            raise ValueError(f"a prompt must have 1 to {max_length} tokens, not {keys.shape[0]}")
        cdef int slot = self.vacant.back()
        cdef Sequence* sequence = &self.sequences[slot]
        sequence.keys.assign(&keys[0], &keys[0] + keys.shape[0])
        sequence.progress = <void*>progress
        sequence.chain.space, sequence.root = space, -1 - variant
        sequence.prompt_length = sequence.length = keys.shape[0]
        sequence.max_length = max_length
        sequence.computed = sequence.ending = 0
        sequence.patched_until, sequence.tapped_from, sequence.tapped_until = patched_until, tapped_from, tapped_until
        sequence.logprobs, sequence.processed, sequence.guided = logprobs, processed, guided
        sequence.transient, sequence.scattered, sequence.spent = transient, resumed, False
        sequence.last_step = self.next_step
        self.vacant.pop_back()
        self.order.push_back(slot)
        self.admitted += 1
        return slot

    cdef void remove(self, vector[int]& slots) noexcept nogil:
        """Vacate slots, whose sequences hold no blocks and are in no step."""
        cdef int slot
        cdef size_t kept = 0
        for slot in slots:
            self.sequences[slot].progress = NULL
            self.vacant.push_back(slot)
        for slot in self.order:
            if self.sequences[slot].progress != NULL:
                self.order[kept] = slot
                kept += 1
        self.order.erase(self.order.begin() + kept, self.order.end())
