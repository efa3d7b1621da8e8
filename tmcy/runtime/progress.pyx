"""What one request has produced so far."""

cimport cython
from libc.math cimport INFINITY

from tmcy.runtime.sync cimport unix_microseconds

cdef Atomic interrupted


cdef int64_t interruptions() noexcept nogil:
    """How often any request of the process has been interrupted. While it stands still, a loop need not look."""
    return interrupted.load()


@cython.final
cdef class Progress:
    """Written by the step loop without the GIL, and read from any thread.

    Everything is in place before `ending` is set, and nothing changes after. The loop only borrows
    the object: its owner keeps it alive until the `SignalQueue` has reported the end of `ticket`.
    """

    def __cinit__(self, int64_t ticket):
        self.ticket = ticket
        self.metrics = RequestMetrics()

    @property
    def ending(self):
        return self.ended.load()

    @property
    def generated(self):
        return self.count.load()

    @property
    def positions(self):
        """Outputs that the caller asked for are complete for the positions before this."""
        return self.reached.load()

    def tokens(self, size_t start=0):
        """The generated ids, from the `start`-th on."""
        cdef size_t count = self.count.load()
        cdef vector[int32_t] ids
        self.guard.lock()
        try:
            ids.assign(self.ids.begin() + min(start, count), self.ids.begin() + count)
        finally:
            self.guard.unlock()
        return ids

    def logprobs(self, size_t start=0):
        """A dict from id to logprob for each of `tokens(start)`, without the ids that could not be sampled."""
        cdef size_t count = self.count.load(), at
        cdef size_t width = self.width if count else 0  # set with the first token
        cdef vector[Logprob] entries
        self.guard.lock()
        try:
            entries.assign(self.entries.begin() + width * min(start, count), self.entries.begin() + width * count)
        finally:
            self.guard.unlock()
        rows = []
        for at in range(entries.size()):
            if at % width == 0:
                rows.append({entries[at].token: entries[at].value})
            elif entries[at].value != -INFINITY:
                rows[-1][entries[at].token] = entries[at].value
        return rows

    def watch(self):
        """Ask for a signal at each new token."""
        self.watched.store(1)

    def interrupt(self, Ending ending):
        """Ask the loop to end the request at its next turn. The first reason given holds."""
        self.interruption.set_once(ending)
        interrupted.increment()

    def end(self, Ending ending):
        """End a request that the loop does not hold. False if it had ended before."""
        return self.c_end(ending)

    cdef int grow(self, size_t count, const Logprob* entries, int width) except -1 nogil:
        """Make room for the token after the first `count`, and add its entries."""
        if count == 0:
            self.width = width
            self.metrics.first_token.store(unix_microseconds())
        self.guard.lock()
        try:
            if count == self.ids.size():
                self.ids.resize(max(2 * count, <size_t>64))
            self.entries.insert(self.entries.end(), entries, entries + width)
        finally:
            self.guard.unlock()
        return 0

    cdef void reach(self, int position) noexcept nogil:
        """Raise `positions`. Computing a preempted sequence again does not lower it."""
        self.reached.store(max(self.reached.load(), position))

    cdef bint c_end(self, int ending) noexcept nogil:
        self.metrics.finished.set_once(unix_microseconds())
        return self.ended.set_once(ending)
