"""What one request has produced so far."""

from libc.math cimport INFINITY
from libc.string cimport memcpy

from tmcy.runtime.sync cimport unix_microseconds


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
        return self.tail(self.drawn, start, self.count.load())

    def logprobs(self, size_t start=0):
        """A dict from id to logprob for each of `tokens(start)`, without the ids that could not be drawn."""
        cdef size_t count = self.count.load(), at
        cdef size_t width = self.width if count else 0  # set with the first token
        cdef float value
        cdef vector[int32_t] entries = self.tail(self.entries, 2 * width * start, 2 * width * count)
        rows = []
        for at in range(entries.size() // 2):
            memcpy(&value, &entries[2 * at + 1], sizeof(float))
            if at % width == 0:
                rows.append({entries[2 * at]: value})
            elif value != -INFINITY:
                rows[-1][entries[2 * at]] = value
        return rows

    def watch(self):
        """Ask for a signal at each new token."""
        self.watched.store(1)

    def interrupt(self, Ending ending):
        """Ask the loop to end the request at its next turn. The first reason given holds."""
        self.interruption.set_once(ending)

    def end(self, Ending ending):
        """End a request that the loop does not hold. False if it had ended before."""
        return self.c_end(ending)

    cdef int append(self, int32_t token, const int32_t* entries, int width) except -1 nogil:
        """Add a token and its `width` logprob entries. Most tokens take no lock, which would double their cost."""
        cdef size_t count = self.count.load()
        if count == 0:
            self.width = width
            self.metrics.first_token.store(unix_microseconds())
        if width or count == self.drawn.size():
            self.guard.lock()
            try:
                if count == self.drawn.size():
                    self.drawn.resize(max(2 * count, <size_t>64))
                self.entries.insert(self.entries.end(), entries, entries + 2 * width)
            finally:
                self.guard.unlock()
        self.drawn[count] = token
        self.count.store(count + 1)
        return 0

    cdef bint c_end(self, int ending) noexcept nogil:
        self.metrics.finished.set_once(unix_microseconds())
        return self.ended.set_once(ending)

    cdef vector[int32_t] tail(self, vector[int32_t]& values, size_t start, size_t end) except *:
        cdef vector[int32_t] copied
        self.guard.lock()
        try:
            if start < end:
                copied.assign(values.begin() + start, values.begin() + end)
        finally:
            self.guard.unlock()
        return copied
