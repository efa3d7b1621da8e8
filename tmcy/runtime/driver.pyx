"""The five device calls that a step needs, so that one loop serves both backends."""

from libc.stdint cimport uintptr_t


cdef class Driver:
    """Copies, events and graph replay, by address.

    Cython calls the `c_` methods without the GIL; Python calls their namesakes. A subclass written
    in Python overrides the Python methods, and the `c_` methods take the GIL to reach them.
    `CudaDriver` overrides both.
    """

    def copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream):
        """Queue a copy between device or pinned memory, which must stay untouched until it ends."""
        raise NotImplementedError

    def record(self, uintptr_t event, uintptr_t stream):
        """Make the event stand for all work queued on the stream so far."""
        raise NotImplementedError

    def wait(self, uintptr_t stream, uintptr_t event):
        """Hold the stream's later work until the work that the event stands for now has ended."""
        raise NotImplementedError

    def synchronize(self, uintptr_t event):
        """Block the host until the event's work has ended. This is the host's only way to wait."""
        raise NotImplementedError

    def replay(self, uintptr_t graph, uintptr_t stream):
        """Queue a captured graph."""
        raise NotImplementedError

    cdef int c_copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream) except -1 nogil:
        with gil:
            self.copy(target, source, nbytes, stream)
        return 0

    cdef int c_record(self, uintptr_t event, uintptr_t stream) except -1 nogil:
        with gil:
            self.record(event, stream)
        return 0

    cdef int c_wait(self, uintptr_t stream, uintptr_t event) except -1 nogil:
        with gil:
            self.wait(stream, event)
        return 0

    cdef int c_synchronize(self, uintptr_t event) except -1 nogil:
        with gil:
            self.synchronize(event)
        return 0

    cdef int c_replay(self, uintptr_t graph, uintptr_t stream) except -1 nogil:
        with gil:
            self.replay(graph, stream)
        return 0
