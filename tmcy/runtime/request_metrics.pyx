"""One request's times and counts."""

from tmcy.runtime.sync cimport unix_microseconds


cdef class RequestMetrics:
    """Atomic fields that any thread may read while the engine writes them.

    Times are Unix microseconds, and 0 until the event has happened.
    """

    def __cinit__(self):
        self.enqueued.store(unix_microseconds())

    @property
    def enqueue_time(self):
        return self.enqueued.load()

    @property
    def scheduled_time(self):
        """When it first got blocks and a place in a step."""
        return self.scheduled.load()

    @property
    def first_token_time(self):
        return self.first_token.load()

    @property
    def finish_time(self):
        return self.finished.load()

    @property
    def cached_tokens(self):
        """The leading tokens, a session's history included, that were found in the cache."""
        return self.cached.load()

    @property
    def preemptions(self):
        return self.preempted.load()

    @property
    def draft_tokens(self):
        """The draft tokens that were verified."""
        return self.drafted.load()

    @property
    def accepted_tokens(self):
        """Those of `draft_tokens` that became output."""
        return self.accepted.load()

    cdef void count_drafts(self, int drafted, int accepted) noexcept nogil:
        self.drafted.store(self.drafted.load() + drafted)
        self.accepted.store(self.accepted.load() + accepted)

    def __repr__(self):
        names = "enqueue_time", "scheduled_time", "first_token_time", "finish_time", "cached_tokens", "preemptions"
        names += "draft_tokens", "accepted_tokens"
        fields = ", ".join([f"{name}={getattr(self, name)}" for name in names])
        return f"RequestMetrics({fields})"
