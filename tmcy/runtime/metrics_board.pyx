"""The engine's figures, as snapshots that agree with themselves."""


cdef class MetricsBoard:
    """The engine's thread counts in `current` and publishes it whole. Any thread may `read`."""

    def read(self):
        """The latest snapshot, as a dict."""
        cdef Figures figures
        self.guard.lock()
        figures = self.published
        self.guard.unlock()
        return figures

    cdef void publish(self) noexcept nogil:
        self.guard.lock()
        self.published = self.current
        self.guard.unlock()
