from cpython.pystate cimport PyThreadState
from libc.stdint cimport uintptr_t

from tmcy.runtime.driver cimport Driver


cdef void* cuda_symbol(const char* name) except NULL
cdef int check(int status, const char* call) except -1 nogil
cdef PyThreadState* before_call() noexcept
cdef int after_call(PyThreadState* state, int status) noexcept nogil


cdef class CudaDriver(Driver):
    cdef int (*memcpy_async)(uintptr_t, uintptr_t, size_t, uintptr_t) noexcept nogil
    cdef int (*event_record)(uintptr_t, uintptr_t) noexcept nogil
    cdef int (*stream_wait_event)(uintptr_t, uintptr_t, unsigned) noexcept nogil
    cdef int (*event_synchronize)(uintptr_t) noexcept nogil
    cdef int (*graph_launch)(uintptr_t, uintptr_t) noexcept nogil
    cdef int (*context_push)(uintptr_t) noexcept nogil
    cdef int (*context_pop)(uintptr_t*) noexcept nogil
