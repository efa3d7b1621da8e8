"""GPU work that is ready to be queued, now or in a graph.

Nothing here lets go of the GIL, except as `cuda_driver.count_communicators` says.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from tmcy.runtime.cuda_driver cimport after_call, before_call, check, cuda_symbol

from tmcy.runtime.cuda_driver import CudaError

# These mirror cuda.h.
cdef enum:
    CLUSTER_DIMENSION = 4
    PROGRAMMATIC_STREAM_SERIALIZATION = 6
    CAPTURE_MODE_THREAD_LOCAL = 1
    TENSOR_MAP_UINT64 = 4
    TENSOR_MAP_SWIZZLE_128B = 3
    TENSOR_MAP_L2_PROMOTION_256B = 3

cdef struct LaunchAttribute:
    int id
    int padding
    unsigned value[16]

cdef struct LaunchConfig:
    unsigned grid[3]
    unsigned block[3]
    unsigned shared_bytes
    uintptr_t stream
    LaunchAttribute* attributes
    unsigned attribute_count

ctypedef int (*LaunchKernel)(const LaunchConfig*, uintptr_t, void**, void**) noexcept
ctypedef int (*BeginCapture)(uintptr_t, int) noexcept
ctypedef int (*EndCapture)(uintptr_t, uintptr_t*) noexcept
ctypedef int (*Instantiate)(uintptr_t*, uintptr_t, unsigned long long) noexcept
ctypedef int (*Upload)(uintptr_t, uintptr_t) noexcept
ctypedef int (*Destroy)(uintptr_t) noexcept
ctypedef int (*EncodeTiled)(
    char*, int, uint32_t, uintptr_t, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*,
    int, int, int, int,
) noexcept
ctypedef int (*Matmul)(
    uintptr_t, uintptr_t, const float*, uintptr_t, uintptr_t, uintptr_t, uintptr_t, const float*,
    uintptr_t, uintptr_t, uintptr_t, uintptr_t, const char*, uintptr_t, size_t, uintptr_t,
) noexcept

cdef LaunchKernel launch_kernel = NULL


def encode_tensor_map(uintptr_t address, list shape, list strides, list box, bint swizzled):
    """The 128 bytes of a four-dimensional map of 64-bit elements. `strides` omits the first."""
    cdef uint64_t c_shape[4]
    cdef uint64_t c_strides[3]
    cdef uint32_t c_box[4]
    cdef uint32_t steps[4]
    cdef char space[192]
    cdef char* encoded = space + (-<uintptr_t>space & 63)
    c_shape, c_strides, c_box, steps = shape, strides, box, [1, 1, 1, 1]
    check(
        (<EncodeTiled>cuda_symbol("cuTensorMapEncodeTiled"))(
            encoded, TENSOR_MAP_UINT64, 4, address, c_shape, c_strides, c_box, steps,
            0, TENSOR_MAP_SWIZZLE_128B if swizzled else 0, TENSOR_MAP_L2_PROMOTION_256B, 0,
        ),
        "cuTensorMapEncodeTiled",
    )
    return encoded[:128]


cdef class Launch:
    cpdef submit(self, uintptr_t stream):
        """Queue the work. The memory that it names must live until it has run."""
        raise NotImplementedError


cdef class KernelLaunch(Launch):
    """A kernel with one argument, a struct.

    With `overlap` it may start before the kernel ahead of it has ended. With `cluster` above 1, that
    many blocks along the grid's first dimension form a cluster.
    """

    cdef uintptr_t function
    cdef bytes argument
    cdef LaunchConfig config
    cdef LaunchAttribute attributes[2]

    def __cinit__(
        self, uintptr_t function, bytes argument, tuple grid, unsigned threads, unsigned shared_bytes,
        unsigned cluster, bint overlap,
    ):
        global launch_kernel
        if launch_kernel == NULL:
            launch_kernel = <LaunchKernel>cuda_symbol("cuLaunchKernelEx")
        self.function = function
        self.argument = argument
        for axis in range(3):
            self.config.grid[axis] = grid[axis] if axis < len(grid) else 1
            self.config.block[axis] = threads if axis == 0 else 1
        self.config.shared_bytes = shared_bytes
        self.config.attributes = self.attributes
        if cluster > 1:
            self.add_attribute(CLUSTER_DIMENSION, cluster, 1)
        if overlap:
            self.add_attribute(PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0)

    cdef void add_attribute(self, int id, unsigned first, unsigned rest) noexcept:
        cdef LaunchAttribute* attribute = &self.attributes[self.config.attribute_count]
        attribute.id = id
        attribute.value[0] = first
        attribute.value[1] = attribute.value[2] = rest
        self.config.attribute_count += 1

    cpdef submit(self, uintptr_t stream):
        cdef void* argument = <char*>self.argument
        self.config.stream = stream
        cdef PyThreadState* state = before_call()
        check(after_call(state, launch_kernel(&self.config, self.function, &argument, NULL)), "cuLaunchKernelEx")


cdef class MatmulLaunch(Launch):
    """out = x Wᵀ + beta × out, by cuBLASLt. `plan` is a `cublaslt.Plan`, which this keeps alive."""

    cdef object plan
    cdef uintptr_t weights, inputs, out
    cdef float beta

    def __cinit__(self, plan, uintptr_t weights, uintptr_t inputs, uintptr_t out, float beta):
        self.plan = plan
        self.weights = weights
        self.inputs = inputs
        self.out = out
        self.beta = beta

    cpdef submit(self, uintptr_t stream):
        cdef float alpha = 1
        plan = self.plan
        cdef bytes algorithm_bytes = plan.algorithm
        cdef const char* algorithm = algorithm_bytes
        cdef uintptr_t function = plan.function, handle = plan.handle, operation = plan.operation
        cdef uintptr_t weights_layout = plan.weights, inputs_layout = plan.inputs, out_layout = plan.out
        cdef uintptr_t workspace = plan.workspace
        cdef size_t workspace_bytes = plan.workspace_bytes
        cdef PyThreadState* state = before_call()
        cdef int status = (<Matmul>function)(
            handle, operation, &alpha, self.weights, weights_layout, self.inputs, inputs_layout, &self.beta,
            self.out, out_layout, self.out, out_layout, algorithm, workspace, workspace_bytes, stream,
        )
        after_call(state, status)
        if status != 0:
            raise CudaError(f"cublasLtMatmul failed with status {status}")


cdef class Graph:
    """Launches captured on an otherwise unused stream, as a graph to replay through `ptr`.

    A capture fails, and makes the other call fail too, if any thread synchronises the device while it
    is open. So the launches are prepared beforehand, and no Python thread runs while it is.
    """

    cdef readonly uintptr_t ptr
    cdef Destroy destroy

    def __cinit__(self, list launches, uintptr_t stream):
        cdef uintptr_t graph = 0
        cdef int status
        cdef Launch launch
        cdef PyThreadState* state
        cdef Instantiate instantiate = <Instantiate>cuda_symbol("cuGraphInstantiateWithFlags")
        self.destroy = <Destroy>cuda_symbol("cuGraphExecDestroy")
        check((<BeginCapture>cuda_symbol("cuStreamBeginCapture_v2"))(stream, CAPTURE_MODE_THREAD_LOCAL), "capture")
        try:
            try:
                for launch in launches:
                    launch.submit(stream)
            finally:
                status = (<EndCapture>cuda_symbol("cuStreamEndCapture"))(stream, &graph)
            check(status, "capture")
            state = before_call()
            check(after_call(state, instantiate(&self.ptr, graph, 0)), "cuGraphInstantiate")
        finally:
            if graph:
                (<Destroy>cuda_symbol("cuGraphDestroy"))(graph)

    def upload(self, uintptr_t stream):
        """Do now what would slow its first replay on that stream."""
        cdef Upload upload = <Upload>cuda_symbol("cuGraphUpload")
        cdef PyThreadState* state = before_call()
        check(after_call(state, upload(self.ptr, stream)), "cuGraphUpload")

    def __dealloc__(self):
        cdef PyThreadState* state
        if self.ptr:
            state = before_call()
            after_call(state, self.destroy(self.ptr))
