from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from tmcy.runtime.batch_copy cimport BatchCopy
from tmcy.runtime.driver cimport Driver
from tmcy.runtime.records cimport Logprob, SampledToken, ScheduledStep


# How much of a declared download a step fetches.
cpdef enum TransferSize:
    PER_SAMPLE = 0  # a record for each row of logits
    PER_LOGPROB = 1  # a record for each logprob entry
    WITH_OUTPUTS = 2  # all of it, in a step that writes callers' outputs


cdef struct DeclaredDownload:
    uintptr_t host, device
    size_t records, record_bytes
    TransferSize size


cdef class Phase:
    cdef readonly int index
    cdef public BatchCopy uploads
    cdef BatchCopy fetches
    cdef vector[DeclaredDownload] downloads
    cdef const SampledToken* sampled
    cdef const Logprob* logprobs
    cdef ScheduledStep step
    cdef Driver driver
    cdef uintptr_t upload_stream, compute_stream, download_stream
    cdef uintptr_t uploaded, computed, downloaded
    cdef list owners

    cdef int c_upload(self) except -1 nogil
    cdef int replay(self, uintptr_t graph) except -1 nogil
    cdef int c_fetch(self) except -1 nogil
    cdef int c_wait(self) except -1 nogil
