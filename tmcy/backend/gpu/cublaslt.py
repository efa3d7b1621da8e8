"""Products with many tokens, by cuBLASLt. It is called directly, since CuPy's matmul cannot be captured."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from tmcy.backend.gpu.arrays import convert
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.quantized import format_of
from tmcy.backend.gpu.rowwise import Fp8Rows
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear
from tmcy.backend.quantized import Fp8
from tmcy.runtime.cuda_driver import CudaError, count_communicators
from tmcy.runtime.launch import MatmulLaunch

WORKSPACE_BYTES = 32 << 20
MAX_PLANS = 1024

# From cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "uint8": 28}  # our bytes are e4m3
_COMPUTE_32F = 68
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_EPILOGUE_BIAS = 4
_A_SCALE_POINTER, _B_SCALE_POINTER, _A_SCALE_MODE, _B_SCALE_MODE = 17, 18, 31, 32
_SCALE_RUNS, _SCALE_SQUARES = 4, 5  # 1 × 128 and 128 × 128
_FIRST_WITH_BLOCK_SCALES = 120900
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEMES = 1, 3
_REDUCE_IN_COMPUTE_TYPE = 2
_HEURISTIC_RESULT_BYTES, _ALGORITHM_BYTES = 96, 64


@cache
def _load(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    return kind(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _library() -> ctypes.CDLL:
    """A PyDLL keeps the GIL during calls, which `count_communicators` says when to do."""
    return _load(ctypes.CDLL if count_communicators() else ctypes.PyDLL)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise CudaError(f"cublasLt{name} failed with status {status}")


class _Object(c_void_p):
    """A cuBLASLt handle or descriptor, destroyed with this."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        super().__init__()
        self._kind = kind
        self._destroy = getattr(_library(), f"cublasLt{kind}Destroy")
        _call(f"{kind}Create", byref(self), *arguments)

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(sizeof(value)))

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)


@cache
def _data_type(dtype: np.dtype) -> int:
    return _DATA_TYPES[dtype.name]


def _matrix(array: Array, width: int) -> _Object:
    """cuBLASLt is column-major, so it sees a row-major array as its transpose."""
    height, stride = array.shape
    return _Object("MatrixLayout", _data_type(array.dtype), c_uint64(width), c_uint64(height), c_int64(stride))


def _operation(x: Array | Fp8Rows, linear: Linear) -> _Object:
    operation = _Object("MatmulDesc", _COMPUTE_32F, _DATA_TYPES["float32"])
    operation.set(_TRANSPOSE_A, c_int(1))
    if linear.bias is not None:
        operation.set(_EPILOGUE, c_int(_EPILOGUE_BIAS))
        operation.set(_BIAS_POINTER, c_void_p(linear.bias.data.ptr))
    if isinstance(x, Fp8Rows):
        weight = linear.weight
        operation.set(_A_SCALE_MODE, c_int(_SCALE_RUNS if weight.format == Fp8(rows=1) else _SCALE_SQUARES))
        operation.set(_A_SCALE_POINTER, c_void_p(weight.arrays[1].data.ptr))
        operation.set(_B_SCALE_MODE, c_int(_SCALE_RUNS))
        operation.set(_B_SCALE_POINTER, c_void_p(x.scales.data.ptr))
    return operation


class Plan:
    """The descriptors and algorithm of one product, outᵀ = W xᵀ, as `MatmulLaunch` reads them."""

    def __init__(
        self, handle: _Object, workspace: Array, operation: _Object, x: Array, weight: Array, out: Array
    ) -> None:
        height, depth = weight.shape
        self._objects = (handle, operation, _matrix(weight, depth), _matrix(x, depth), _matrix(out, height))
        self.handle, self.operation, self.weights, self.inputs, self.out = (item.value for item in self._objects)
        self.function = ctypes.cast(_library().cublasLtMatmul, c_void_p).value
        self.workspace, self.workspace_bytes = workspace.data.ptr, workspace.nbytes
        self.algorithm = b""

    def find_algorithm(self) -> bytes:
        """The best by cuBLASLt's heuristics, or nothing."""
        preference = _Object("MatmulPreference")
        preference.set(_MAX_WORKSPACE_BYTES, c_uint64(self.workspace_bytes))
        preference.set(_REDUCTION_SCHEMES, c_int(_REDUCE_IN_COMPUTE_TYPE))  # no atomics, no 16-bit partial sums
        result, found = ctypes.create_string_buffer(_HEURISTIC_RESULT_BYTES), c_int()
        _call("MatmulAlgoGetHeuristic", *self._objects, self._objects[-1], preference, 1, result, byref(found))
        return result.raw[:_ALGORITHM_BYTES] if found.value else b""


class CublasLt:
    def __init__(self, launcher: Launcher, arena: Arena, max_outputs: int) -> None:
        self._launcher = launcher
        self._handle = _Object("")
        self._workspace = arena.empty((WORKSPACE_BYTES,), np.uint8)
        self._float_bias = arena.empty((max_outputs,), np.float32)
        self._algorithms: dict[tuple[Any, ...], bytes] = {}  # by sizes
        self._plans: dict[tuple[Any, ...], Plan] = {}  # by sizes, and the addresses that descriptors hold
        self.has_block_scales = _library().cublasLtGetVersion() >= _FIRST_WITH_BLOCK_SCALES

    def __call__(self, x: Array | Fp8Rows, linear: Linear, out: Array, *, add: bool = False) -> None:
        """out = linear(x), or with `add`, out += linear(x). FP8 rows go with FP8 weights, and no float32 bias."""
        if linear.bias is not None and out.dtype == np.float32:  # cuBLASLt takes a bias to have the result's dtype
            bias = self._float_bias[: len(linear.bias)].reshape(linear.bias.shape)
            convert(self._launcher, linear.bias, bias)
            linear = Linear(linear.weight, bias)
        inputs: Array = x
        weight: Array = linear.weight
        pointers = [] if linear.bias is None else [linear.bias.data.ptr]
        if isinstance(x, Fp8Rows):
            inputs, (weight, scales) = x.codes, weight.arrays
            pointers += [x.scales.data.ptr, scales.data.ptr]
        sizes = (weight.shape, format_of(linear.weight), linear.bias is None, out.shape, out.dtype)
        plan = self._plans.get((sizes, *pointers))
        if plan is None:
            if len(self._plans) == MAX_PLANS:
                self._plans, self._algorithms = {}, {}
            plan = Plan(self._handle, self._workspace, _operation(x, linear), inputs, weight, out)
            plan.algorithm = self._algorithms[sizes] = self._algorithms.get(sizes) or plan.find_algorithm()
            if not plan.algorithm:
                raise CudaError(f"cuBLASLt has no algorithm for {inputs.shape} times {weight.shape} in {weight.dtype}")
            self._plans[(sizes, *pointers)] = plan
        self._launcher.enqueue(MatmulLaunch(plan, weight.data.ptr, inputs.data.ptr, out.data.ptr, float(add)))
