"""Products with many tokens, by cuBLASLt. It is called directly, since CuPy's matmul cannot be captured."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.interface import Arena, Linear
from tmcy.backend.layouts import Array
from tmcy.runtime.cuda_driver import CudaError
from tmcy.runtime.launch import MatmulLaunch

WORKSPACE_BYTES = 32 << 20
MAX_PLANS = 4096

# From cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F = 68
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_EPILOGUE_BIAS = 4
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEMES = 1, 3
_REDUCE_IN_COMPUTE_TYPE = 2
_HEURISTIC_RESULT_BYTES, _ALGORITHM_BYTES = 96, 64


@cache
def _library() -> ctypes.PyDLL:
    """A PyDLL keeps the GIL during calls; these are short, and getting it back may not be."""
    return ctypes.PyDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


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


def _matrix(array: Array, width: int) -> _Object:
    """cuBLASLt is column-major, so it sees a row-major array as its transpose."""
    height, stride = array.shape
    return _Object("MatrixLayout", _DATA_TYPES[array.dtype.name], c_uint64(width), c_uint64(height), c_int64(stride))


class Plan:
    """The descriptors and algorithm of one product, outᵀ = W xᵀ, as `MatmulLaunch` reads them."""

    def __init__(self, handle: _Object, workspace: Array, x: Array, linear: Linear, out: Array) -> None:
        height, depth = linear.weight.shape
        operation = _Object("MatmulDesc", _COMPUTE_32F, _DATA_TYPES["float32"])
        operation.set(_TRANSPOSE_A, c_int(1))
        if linear.bias is not None:
            operation.set(_EPILOGUE, c_int(_EPILOGUE_BIAS))
            operation.set(_BIAS_POINTER, c_void_p(linear.bias.data.ptr))
        self._objects = (handle, operation, _matrix(linear.weight, depth), _matrix(x, depth), _matrix(out, height))
        self.handle, self.operation, self.weights, self.inputs, self.out = (item.value for item in self._objects)
        self.function = ctypes.cast(_library().cublasLtMatmul, c_void_p).value
        self.workspace, self.workspace_bytes = workspace.data.ptr, workspace.nbytes

        preference = _Object("MatmulPreference")
        preference.set(_MAX_WORKSPACE_BYTES, c_uint64(workspace.nbytes))
        preference.set(_REDUCTION_SCHEMES, c_int(_REDUCE_IN_COMPUTE_TYPE))  # no atomics, no 16-bit partial sums
        result, found = ctypes.create_string_buffer(_HEURISTIC_RESULT_BYTES), c_int()
        _call("MatmulAlgoGetHeuristic", *self._objects, self._objects[-1], preference, 1, result, byref(found))
        if not found.value:
            raise CudaError(f"cuBLASLt has no algorithm for {x.shape} times {linear.weight.shape} into {out.dtype}")
        self.algorithm = result.raw[:_ALGORITHM_BYTES]


class CublasLt:
    def __init__(self, launcher: Launcher, arena: Arena) -> None:
        self._enqueue = launcher.enqueue
        self._handle = _Object("")
        self._workspace = arena.empty((WORKSPACE_BYTES,), np.uint8)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __call__(self, x: Array, linear: Linear, out: Array, *, add: bool = False) -> None:
        """out = linear(x), or with `add`, out += linear(x)."""
        key = (linear.weight.shape, out.shape, out.dtype, None if linear.bias is None else linear.bias.data.ptr)
        if key not in self._plans:
            if len(self._plans) == MAX_PLANS:
                self._plans.clear()
            self._plans[key] = Plan(self._handle, self._workspace, x, linear, out)
        self._enqueue(MatmulLaunch(self._plans[key], linear.weight.data.ptr, x.data.ptr, out.data.ptr, float(add)))
