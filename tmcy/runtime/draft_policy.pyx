"""How many tokens to draft."""

from libc.math cimport sqrt


cdef double DECAY = 0.99  # of the counts, at each step
cdef double HOPE = 0.8  # the acceptance that is assumed of a first draft that has not been tried lately
cdef double LOYALTY = 1.02  # another number must be this much better than the latest, since each has its own graphs


cdef class DraftPolicy:
    """Chooses the number that gives the most tokens a second, from measured acceptance and a model of a step's cost.

    The counts fade, so a number that was given up is tried again later. It reads no clock, so all the
    ranks of a model choose alike.

    Args:
        lookahead: the positions beyond a step's that the drafter writes to the cache; 0 if it has no cache.
        verify_seconds: a step of the target, by its number of tokens. No step has more samples than this covers.
        draft_seconds: making the drafts, by their number for each row, from 0, and then by the number of rows.
        context_seconds: reading one token's keys and values in the target.
    """

    def __cinit__(self, int max_drafts=0, *, int lookahead=0, bint adaptive=True, verify_seconds=(0,),
                  draft_seconds=(), double context_seconds=0):
        self.max_drafts, self.lookahead, self.adaptive = max_drafts, lookahead, adaptive
        self.verify_seconds, self.draft_seconds, self.context_seconds = verify_seconds, draft_seconds, context_seconds
        self.max_samples = self.verify_seconds.size() - 1

    cdef int choose(self, DraftTally* tally, int rows, int64_t context) noexcept nogil:
        """The drafts for each of `rows` sequences, which hold `context` tokens together. It empties the tally."""
        if not self.max_drafts or not rows:
            return 0
        cdef int limit = max(0, min(self.max_drafts, self.max_samples // rows - 1))
        cdef int drafts, best = 0
        cdef double survival = 1, hope = HOPE, acceptance, tokens = 1, rate, best_rate = 0
        for drafts in range(self.max_drafts):
            self.tried[drafts] = DECAY * self.tried[drafts] + tally.tried[drafts]
            self.kept[drafts] = DECAY * self.kept[drafts] + tally.kept[drafts]
            tally.tried[drafts] = tally.kept[drafts] = 0
        if not self.adaptive or not limit:
            return limit

        for drafts in range(limit + 1):
            if drafts:
                acceptance = (self.kept[drafts - 1] + hope) / (self.tried[drafts - 1] + 1)
                survival *= acceptance
                hope = sqrt(acceptance)  # a draft that follows a right one tends to do better
                tokens += survival
            if drafts == self.max_drafts or not drafts & (drafts - 1):  # 0, the powers of two, and the most
                rate = tokens / self.seconds(drafts, rows, context) * (LOYALTY if drafts == self.latest else 1)
                if rate > best_rate:
                    best, best_rate = drafts, rate
        self.latest = best
        return best

    cdef double seconds(self, int drafts, int rows, int64_t context) noexcept nogil:
        """Attention reads the cache once for a row's tokens, but computes for each."""
        cdef double attention = context * self.context_seconds * (1 + 0.1 * drafts)
        return self.verify_seconds[rows * (1 + drafts)] + attention + self.draft_seconds[drafts][rows]
