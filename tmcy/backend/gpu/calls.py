"""Checked calls to the CUDA driver, for everything off the hot path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from tmcy.runtime.cuda_driver import CudaError


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The function's first result, if it has one. Raises MemoryError or CudaError."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function.__name__} ran out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed: {driver.cuGetErrorString(status)[1].decode()}")
    return results[0] if results else None
