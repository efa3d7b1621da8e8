"""Host arrays of any library as NumPy arrays, bfloat16 included."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The leading fields of a DLTensor."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    ]


class _Export:
    """One export of an array, with bfloat16, which NumPy refuses, relabelled as uint16."""

    def __init__(self, source: Any) -> None:
        self._capsule = source.__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        self.relabelled = head.type_code == _BFLOAT
        if self.relabelled:
            head.type_code = _UNSIGNED

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


def on_gpu(source: Any) -> bool:
    """Whether `source` is a DLPack array in CUDA memory."""
    return hasattr(source, "__dlpack_device__") and int(source.__dlpack_device__()[0]) in _GPU_DEVICES


def host_array(source: Any) -> np.ndarray:
    """View a NumPy array, or a DLPack array in host memory, without a copy."""
    if isinstance(source, np.ndarray):
        return source
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"expected a NumPy or DLPack array, not {type(source).__name__}")
    if on_gpu(source):
        raise TypeError("this array is in GPU memory, but the engine runs on the CPU: copy it to the host first")
    if getattr(source, "requires_grad", False):  # PyTorch will not export a parameter as it is
        source = source.detach()
    export = _Export(source)
    array = np.from_dlpack(export)  # type: ignore[arg-type]
    return array.view(bfloat16) if export.relabelled else array
