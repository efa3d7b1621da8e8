"""The Driver of a GPU. libcuda is opened on first use, so building this needs no CUDA toolkit."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from tmcy.runtime.driver cimport Driver

ctypedef int (*GetErrorString)(int, const char**) noexcept nogil

cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread() nogil
    void PyEval_RestoreThread(PyThreadState*) nogil

cdef int communicators = 0


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""


cdef void* cuda_symbol(const char* name) except NULL:
    cdef void* library = dlopen("libcuda.so.1", RTLD_NOW)
    if library == NULL:
        raise CudaError(f"cannot load the NVIDIA driver: {dlerror().decode()}")
    cdef void* symbol = dlsym(library, name)
    if symbol == NULL:
        raise CudaError(f"the NVIDIA driver has no {name.decode()}; tmcy needs one for CUDA 12.3 or later")
    return symbol


cdef int check(int status, const char* call) except -1 nogil:
    cdef const char* reason = NULL
    if status == 0:
        return 0
    with gil:
        (<GetErrorString>cuda_symbol("cuGetErrorString"))(status, &reason)
        raise CudaError(f"{call.decode()} failed: {reason.decode() if reason != NULL else status}")


def count_communicators(int change=0):
    """Add `change` to the number of collective communicators that this process has open, and return that.

    Calls that queue work normally keep the GIL, since getting it back can take 5 ms. But any of them may
    wait for the device, and the device may be in a collective whose other part a thread of this process
    has yet to queue. So while a communicator is open, they all let go of the GIL.
    """
    global communicators
    communicators += change
    return communicators


cdef PyThreadState* before_call() noexcept:
    """Only the one C call may come between this and `after_call`."""
    return PyEval_SaveThread() if communicators else NULL


cdef int after_call(PyThreadState* state, int status) noexcept nogil:
    if state != NULL:
        PyEval_RestoreThread(state)
    return status


cdef class CudaDriver(Driver):
    """Of the Python methods, `synchronize` lets go of the GIL. For the others, see `count_communicators`."""

    def __cinit__(self):
        (<void**>&self.memcpy_async)[0] = cuda_symbol("cuMemcpyAsync")
        (<void**>&self.event_record)[0] = cuda_symbol("cuEventRecord")
        (<void**>&self.stream_wait_event)[0] = cuda_symbol("cuStreamWaitEvent")
        (<void**>&self.event_synchronize)[0] = cuda_symbol("cuEventSynchronize")
        (<void**>&self.graph_launch)[0] = cuda_symbol("cuGraphLaunch")
        (<void**>&self.context_push)[0] = cuda_symbol("cuCtxPushCurrent_v2")
        (<void**>&self.context_pop)[0] = cuda_symbol("cuCtxPopCurrent_v2")

    def push_context(self, uintptr_t context):
        """Make a context current on this thread, until `pop_context`."""
        check(self.context_push(context), "cuCtxPushCurrent")

    def pop_context(self):
        cdef uintptr_t context
        check(self.context_pop(&context), "cuCtxPopCurrent")

    def copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream):
        cdef PyThreadState* state = before_call()
        check(after_call(state, self.memcpy_async(target, source, nbytes, stream)), "cuMemcpyAsync")

    def record(self, uintptr_t event, uintptr_t stream):
        cdef PyThreadState* state = before_call()
        check(after_call(state, self.event_record(event, stream)), "cuEventRecord")

    def wait(self, uintptr_t stream, uintptr_t event):
        cdef PyThreadState* state = before_call()
        check(after_call(state, self.stream_wait_event(stream, event, 0)), "cuStreamWaitEvent")

    def synchronize(self, uintptr_t event):
        with nogil:
            self.c_synchronize(event)

    def replay(self, uintptr_t graph, uintptr_t stream):
        cdef PyThreadState* state = before_call()
        check(after_call(state, self.graph_launch(graph, stream)), "cuGraphLaunch")

    cdef int c_copy(self, uintptr_t target, uintptr_t source, size_t nbytes, uintptr_t stream) except -1 nogil:
        return check(self.memcpy_async(target, source, nbytes, stream), "cuMemcpyAsync")

    cdef int c_record(self, uintptr_t event, uintptr_t stream) except -1 nogil:
        return check(self.event_record(event, stream), "cuEventRecord")

    cdef int c_wait(self, uintptr_t stream, uintptr_t event) except -1 nogil:
        return check(self.stream_wait_event(stream, event, 0), "cuStreamWaitEvent")

    cdef int c_synchronize(self, uintptr_t event) except -1 nogil:
        return check(self.event_synchronize(event), "cuEventSynchronize")

    cdef int c_replay(self, uintptr_t graph, uintptr_t stream) except -1 nogil:
        return check(self.graph_launch(graph, stream), "cuGraphLaunch")
