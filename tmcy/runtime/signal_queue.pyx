"""News from the step loop, on its way to the thread that wakes readers."""


cdef class SignalQueue:
    """Tickets of the requests that have new tokens, and of those that have ended. One thread takes them."""

    def post_end(self, int64_t ticket):
        """Report the end of a request that the loop did not hold."""
        cdef vector[int64_t] none, one
        one.push_back(ticket)
        self.post(none, one)

    def take(self, double timeout=-1):
        """Wait for news, at most `timeout` seconds unless negative, and return (advanced, ended).

        Both may be empty. Once the queue is closed and has no more news, the result is None.
        """
        cdef vector[int64_t] advanced, ended
        cdef bint closed
        with nogil:
            self.guard.lock()
            if self.advanced.empty() and self.ended.empty() and not self.closed:
                self.guard.wait(timeout)
            advanced.swap(self.advanced)
            ended.swap(self.ended)
            closed = self.closed
            self.guard.unlock()
        if closed and advanced.empty() and ended.empty():
            return None
        return advanced, ended

    def close(self):
        self.guard.lock()
        self.closed = True
        self.guard.unlock()
        self.guard.notify()

    cdef void post(self, vector[int64_t]& advanced, vector[int64_t]& ended) noexcept nogil:
        """Move both lists into the queue."""
        if advanced.empty() and ended.empty():
            return
        self.guard.lock()
        self.advanced.insert(self.advanced.end(), advanced.begin(), advanced.end())
        self.ended.insert(self.ended.end(), ended.begin(), ended.end())
        self.guard.unlock()
        self.guard.notify()
        advanced.clear()
        ended.clear()
