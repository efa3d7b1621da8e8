# distutils: language = c++
"""A driver that runs nothing and never takes the GIL. Every draw stays token 0."""

from libc.stdint cimport uintptr_t
from posix.unistd cimport usleep

from tmcy.runtime.driver cimport Driver


cdef class IdleDriver(Driver):
    def record(self, event, stream):
        pass

    def synchronize(self, event):
        pass

    cdef int c_copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream) except -1 nogil:
        return 0

    cdef int c_record(self, uintptr_t event, uintptr_t stream) except -1 nogil:
        return 0

    cdef int c_wait(self, uintptr_t stream, uintptr_t event) except -1 nogil:
        return 0

    cdef int c_synchronize(self, uintptr_t event) except -1 nogil:
        usleep(100)
        return 0

    cdef int c_replay(self, uintptr_t graph, uintptr_t stream) except -1 nogil:
        return 0
