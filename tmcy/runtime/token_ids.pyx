"""Reads a list of token ids at the speed of C."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int32_t


def read_ids(list ids not None, int32_t[::1] out not None, long long vocab):
    """Copy `ids` to `out`, up to the first that is not a plain int in [0, vocab). Returns how many were."""
    cdef Py_ssize_t index
    cdef long long value
    cdef int overflow
    for index in range(min(len(ids), out.shape[0])):
        item = ids[index]
        if type(item) is not int:
            return index
        value = PyLong_AsLongLongAndOverflow(item, &overflow)
        if not 0 <= value < vocab:  # an overflow gives -1
            return index
        out[index] = value
    return min(len(ids), out.shape[0])
