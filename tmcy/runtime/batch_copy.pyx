"""Many small copies, queued together."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcpy


cdef class BatchCopy:
    """Collects copies from all modules, merges those that are adjacent, and queues them at `run`.

    Only `run` calls the driver, and nothing here gives up the GIL before then.

    Args:
        staging: pinned bytes for `stage`.
    """

    def __cinit__(self, Driver driver not None, unsigned char[::1] staging=None):
        self.driver = driver
        self.staging = staging
        self.capacity = 0 if staging is None else staging.shape[0]

    @property
    def room(self):
        """The bytes that `stage` can still take."""
        return self.capacity - self.staged

    def add(self, uintptr_t target, uintptr_t source, size_t nbytes):
        """Copy between device or pinned addresses. The copies of one run must not overlap."""
        self.c_add(target, source, nbytes)

    def stage(self, uintptr_t target, data):
        """Copy a contiguous host buffer, which is read now, to a device address."""
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            if <size_t>view.len > self.capacity - self.staged:
                raise BufferError(f"cannot stage {view.len} bytes: there is room for {self.room}")
            if view.len:
                memcpy(&self.staging[self.staged], view.buf, view.len)
                self.c_add(target, <uintptr_t>&self.staging[self.staged], view.len)
                self.staged += view.len
        finally:
            PyBuffer_Release(&view)

    def run(self, uintptr_t stream):
        self.c_run(stream)

    def recycle(self):
        """Make the staging free again. The copies out of it must have ended."""
        self.c_recycle()

    cdef int c_add(self, uintptr_t target, uintptr_t source, size_t nbytes) except -1 nogil:
        cdef Transfer* last
        if nbytes == 0:
            return 0
        if not self.transfers.empty():
            last = &self.transfers.back()
            if last.target + last.nbytes == target and last.source + last.nbytes == source:
                last.nbytes += nbytes
                return 0
        self.transfers.push_back(Transfer(target, source, nbytes))
        return 0

    cdef int c_run(self, uintptr_t stream) except -1 nogil:
        cdef Transfer transfer
        for transfer in self.transfers:
            self.driver.c_copy(transfer.target, transfer.source, transfer.nbytes, stream)
        self.transfers.clear()
        return 0

    cdef void c_recycle(self) noexcept nogil:
        self.staged = 0
