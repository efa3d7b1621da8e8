"""Whether this machine has a GPU that tmcy can use, found without importing CuPy."""

from __future__ import annotations

import ctypes
from importlib.util import find_spec

OLDEST_DRIVER = 12030  # CUDA 12.3 keeps dependent launches in captured graphs
OLDEST_CAPABILITY = 8
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


def why_unavailable(index: int | None = None) -> str | None:
    """Why GPU `index` (by default the calling thread's) cannot be used, with any remedy; None if it can."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (libcuda.so.1 was not found)"
    version, count, major = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if status := cuda.cuInit(0):
        reason = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(reason))
        return f"the NVIDIA driver did not start: {reason.value.decode() if reason.value else status}"
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if version.value < OLDEST_DRIVER:
        return f"the NVIDIA driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}; 12.3 is needed"
    cuda.cuDeviceGetCount(ctypes.byref(count))
    if index is None:
        current = ctypes.c_int()
        index = 0 if cuda.cuCtxGetDevice(ctypes.byref(current)) else current.value  # an error if there is no context
    if not 0 <= index < count.value:
        return f"GPU {index} was asked for, and {count.value} are visible"
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, index)
    if major.value < OLDEST_CAPABILITY:
        return f"GPU {index} has compute capability {major.value}.x; 8.0 (Ampere) is needed"
    if find_spec("cupy") is None or find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        extra = "cuda13" if version.value >= 13000 else "cuda12"
        return f'CuPy or cuda-bindings is missing; in tmcy\'s directory, run: pip install ".[{extra}]"'
    return None
