from libc.stdint cimport int32_t, uintptr_t

from tmcy.runtime.batch_copy cimport BatchCopy
from tmcy.runtime.driver cimport Driver
from tmcy.runtime.records cimport Step


# A pinned buffer and its twin on the device.
cdef struct Mirror:
    int32_t* host
    uintptr_t device


cdef class Phase:
    cdef readonly int index
    cdef readonly BatchCopy uploads
    cdef BatchCopy downloads
    cdef Step step
    cdef Mirror plan, draws, logprobs
    cdef Driver driver
    cdef uintptr_t upload_stream, compute_stream, download_stream
    cdef uintptr_t uploaded, computed, downloaded
    cdef tuple owners

    cdef int upload(self, size_t plan_size) except -1 nogil
    cdef int replay(self, uintptr_t graph) except -1 nogil
    cdef int download(self) except -1 nogil
    cdef int wait(self) except -1 nogil
