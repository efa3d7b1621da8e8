"""`Device` on a CUDA GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from tmcy.backend import dlpack
from tmcy.backend.attention import AttentionShape
from tmcy.backend.collectives import Collectives, Group
from tmcy.backend.deltanet import DeltaNetShape
from tmcy.backend.gpu import arrays, attention, attention_tiling, files, latent_tiling, memory, quantized
from tmcy.backend.gpu.calls import call
from tmcy.backend.gpu.deltanet import CudaDeltaNetOps
from tmcy.backend.gpu.draft_ops import CudaDraftOps
from tmcy.backend.gpu.gemm import Gemm
from tmcy.backend.gpu.latent_attention import CudaLatentOps
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.lora import CudaLoraOps
from tmcy.backend.gpu.model_ops import CudaModelOps
from tmcy.backend.gpu.nccl import NcclCollectives
from tmcy.backend.gpu.pooling import CudaPoolingOps
from tmcy.backend.gpu.sampling_ops import CudaSamplingOps
from tmcy.backend.gpu.variants import ARRAYS
from tmcy.backend.interface import Arena, Extent, Handle, Stream
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import Array
from tmcy.backend.lora import LoraShapes
from tmcy.backend.model_ops import GemmShapes
from tmcy.backend.quantized import Quantized, Source, WeightFormat
from tmcy.runtime.cuda_driver import CudaDriver


class CudaDevice:
    """GPU `index`, or the calling thread's.

    With `portable` (by default, where TMCY_PORTABLE=1) it runs the sm_80 kernels on any GPU.
    """

    kind: Literal["cuda"] = "cuda"

    def __init__(self, index: int | None = None, *, portable: bool | None = None) -> None:
        if portable is None:
            portable = os.environ.get("TMCY_PORTABLE") == "1"
        call(driver.cuInit, 0)
        self.index = index = cupy.cuda.runtime.getDevice() if index is None else index
        self.driver = CudaDriver()
        self._context = int(call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index)))
        with self.activate():
            self.name: str = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            self.launcher = Launcher(index, portable=portable)
            self.launcher.load([ARRAYS])

    @contextmanager
    def activate(self, stream: Any = None) -> Iterator[None]:
        # CuPy follows the driver's current context. Unlike cudaSetDevice, popping it leaves a thread
        # exactly as it was, and creates no context on the GPU that the thread had before.
        self.driver.push_context(self._context)
        try:
            with nullcontext() if stream is None else stream:
                yield
        finally:
            self.driver.pop_context()

    def storage_dtype(self, dtype: DTypeLike) -> np.dtype:
        return np.dtype(dtype)

    def free_bytes(self) -> int:
        return call(driver.cuMemGetInfo)

    def arena(self) -> Arena:
        return memory.CudaArena(self.index, self.activate)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return memory.pinned(shape, dtype)

    def stream(self) -> Handle:
        return cupy.cuda.Stream(non_blocking=True)

    def current_stream(self) -> Stream:
        return cupy.cuda.get_current_stream()

    def event(self) -> Handle:
        return cupy.cuda.Event(disable_timing=True)

    def capture(self, work: Callable[[], None]) -> Handle:
        return self.launcher.capture(work)

    def address(self, array: Array) -> int:
        return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr

    def holds(self, source: object) -> bool:
        return dlpack.on_gpu(source)

    def adopt(self, source: Any) -> Array:
        if not self.holds(source):
            return dlpack.host_array(source)
        if getattr(source, "requires_grad", False):  # PyTorch will not export a parameter as it is
            source = source.detach()
        array = source if isinstance(source, cupy.ndarray) else cupy.from_dlpack(source)
        if array.device.id != self.index:
            raise TypeError(f"the array is on GPU {array.device.id}, and the engine on GPU {self.index}")
        return array

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.empty(shape, dtype)

    def copy(self, source: Array, *, out: Array) -> None:
        if source.shape != out.shape:
            raise ValueError(f"cannot copy an array of shape {source.shape} into one of {out.shape}")
        if not out.size:
            return
        if isinstance(source, np.ndarray):
            if source.ndim == 2 and min(source.shape) > 1 and source.strides[0] < source.strides[1]:
                source, out = source.T, out.T  # the GPU transposes many times as fast as the host
            self._upload(np.ascontiguousarray(source, out.dtype).reshape(out.shape), out)
        elif source.dtype == out.dtype and source.flags.c_contiguous and out.flags.c_contiguous:
            self.driver.copy(out.data.ptr, source.data.ptr, out.nbytes, self.current_stream().ptr)
        else:
            arrays.convert(self.launcher, source, out)

    def to_host(self, array: Array) -> np.ndarray:
        host, dense = np.empty(array.shape, array.dtype), self._contiguous(array)
        self._transfer(host.ctypes.data, dense.data.ptr, host.nbytes)
        return host

    def extremes(self, array: Array) -> tuple[int, int]:
        dense, result = self._contiguous(array), self.empty((2,), np.int64)
        arrays.find_extremes(self.launcher, dense, result)
        lowest, highest = self.to_host(result).tolist()
        return lowest, highest

    def flag_non_finite(self, values: Array, *, out: Array) -> None:
        arrays.flag_non_finite(self.launcher, values, out)

    def read_files(self, extents: Sequence[Extent], on_read: Callable[[int], None]) -> None:
        cupy.cuda.get_current_stream().synchronize()
        files.read_files(extents, self.activate, on_read)

    def fill_normal(self, out: Array, *, mean: float, std: float, seed: int) -> None:
        arrays.fill_normal(self.launcher, out, mean, std, seed)

    def quantized(self, format: WeightFormat, shape: tuple[int, int], dtype: DTypeLike, arena: Arena) -> Quantized:
        return quantized.allocate(format, shape, dtype, arena)

    def quantized_bytes(self, format: WeightFormat, shape: tuple[int, int]) -> int:
        return quantized.nbytes(format, shape)

    def pack(self, source: Source | Array, *, out: Quantized, first_row: int = 0) -> None:
        quantized.pack(self.launcher, source, out, first_row)

    def kv_block_bytes(self, shape: AttentionShape | LatentShape) -> int:
        return (
            latent_tiling.block_bytes(shape) if isinstance(shape, LatentShape) else attention_tiling.block_bytes(shape)
        )

    def attention_ops(
        self, shape: AttentionShape | LatentShape, arena: Arena, *, max_rows: int, max_query_tokens: int = 1
    ) -> attention.CudaPagedOps:
        if isinstance(shape, LatentShape):
            return CudaLatentOps(self.launcher, shape, arena, max_rows, max_query_tokens)
        return attention.CudaAttentionOps(self.launcher, shape, arena, max_rows, max_query_tokens)

    def deltanet_ops(self, shape: DeltaNetShape, arena: Arena, *, max_tokens: int) -> CudaDeltaNetOps:
        return CudaDeltaNetOps(self.launcher, shape, arena, max_tokens)

    def model_ops(self, shapes: GemmShapes, arena: Arena, *, max_tokens: int) -> CudaModelOps:
        gemm = Gemm(self.launcher, shapes.dtype, arena)
        return CudaModelOps(self.launcher, gemm, shapes, arena, max_tokens)

    def lora_ops(self, shapes: LoraShapes, arena: Arena) -> CudaLoraOps:
        return CudaLoraOps(self, self.launcher, shapes, arena)

    def pooling_ops(self, dtype: DTypeLike) -> CudaPoolingOps:
        return CudaPoolingOps(self.launcher, np.dtype(dtype))

    def collectives(self, group: Group, arena: Arena, *, gather_shape: tuple[int, int]) -> Collectives:
        return NcclCollectives(self.launcher, group, arena, gather_shape)

    def draft_ops(self, dtype: DTypeLike) -> CudaDraftOps:
        return CudaDraftOps(self.launcher, np.dtype(dtype))

    def sampling_ops(self, vocab: int, arena: Arena, *, max_rows: int) -> CudaSamplingOps:
        return CudaSamplingOps(self.launcher, vocab, arena, max_rows)

    def _contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        dense = self.empty(array.shape, array.dtype)
        arrays.convert(self.launcher, array, dense)
        return dense

    def _upload(self, host: np.ndarray, out: Array) -> None:
        dense = out if out.flags.c_contiguous else self.empty(out.shape, out.dtype)
        self._transfer(dense.data.ptr, host.ctypes.data, host.nbytes)
        if dense is not out:
            arrays.convert(self.launcher, dense, out)

    def _transfer(self, target: int, source: int, nbytes: int) -> None:
        """Copy to or from host memory that need not be pinned, and wait for it without the GIL."""
        stream = cupy.cuda.get_current_stream()
        if nbytes:
            call(driver.cuMemcpyAsync, target, source, nbytes, stream.ptr)
        stream.synchronize()
