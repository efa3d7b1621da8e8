from libc.stdint cimport uintptr_t


cdef class Driver:
    cdef int c_copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream) except -1 nogil
    cdef int c_record(self, uintptr_t event, uintptr_t stream) except -1 nogil
    cdef int c_wait(self, uintptr_t stream, uintptr_t event) except -1 nogil
    cdef int c_synchronize(self, uintptr_t event) except -1 nogil
    cdef int c_replay(self, uintptr_t graph, uintptr_t stream) except -1 nogil
