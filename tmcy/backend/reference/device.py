"""The CPU as a `Device`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from tmcy.backend.attention import AttentionShape
from tmcy.backend.collectives import Group
from tmcy.backend.deltanet import DeltaNetShape
from tmcy.backend.dlpack import host_array
from tmcy.backend.interface import Arena, Extent, Handle
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.lora import LoraShapes
from tmcy.backend.model_ops import GemmShapes
from tmcy.backend.quantized import Quantized, Source, WeightFormat
from tmcy.backend.reference import attention, latent_attention
from tmcy.backend.reference.collectives import ReferenceCollectives
from tmcy.backend.reference.deltanet import ReferenceDeltaNetOps
from tmcy.backend.reference.draft_ops import ReferenceDraftOps
from tmcy.backend.reference.lora import ReferenceLoraOps
from tmcy.backend.reference.memory import Budget, HostArena, allocate, available_bytes, pages_of
from tmcy.backend.reference.model import ReferenceModelOps
from tmcy.backend.reference.pooling import ReferencePoolingOps
from tmcy.backend.reference.quantization import dequantize
from tmcy.backend.reference.sampling import ReferenceSamplingOps
from tmcy.backend.reference.streams import Event, HostDriver, Stream


class ReferenceDevice:
    """Computes in float32 with NumPy. See `Device` for the methods.

    Args:
        strict: be as unforgiving as a GPU may be. Streams defer their work until it is awaited, and
            memory that nobody has written holds NaN. By default, on if TMCY_STRICT=1.
        capacity: the bytes that arenas may hold; by default, what the host has available.
    """

    kind: Literal["cpu"] = "cpu"
    name = "CPU (NumPy)"

    def __init__(self, *, strict: bool | None = None, capacity: int | None = None) -> None:
        self.strict = os.environ.get("TMCY_STRICT") == "1" if strict is None else strict
        self.driver = HostDriver(strict=self.strict)
        self._budget = Budget(available_bytes() if capacity is None else capacity)

    def activate(self, stream: Handle | None = None) -> AbstractContextManager[object]:
        return nullcontext() if stream is None else self.driver.using(stream)

    def storage_dtype(self, dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.float32)

    def free_bytes(self) -> int:
        return self._budget.free

    def arena(self) -> HostArena:
        return HostArena(self._budget, strict=self.strict)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return allocate(shape, dtype, poisoned=self.strict)

    def stream(self) -> Handle:
        return self.driver.register(Stream(deferred=self.strict))

    def current_stream(self) -> Stream:
        return self.driver.current_stream

    def event(self) -> Handle:
        return self.driver.register(Event())

    def capture(self, work: Callable[[], None]) -> Handle:
        return self.driver.capture(work)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def holds(self, source: object) -> bool:
        return False

    def adopt(self, source: object) -> np.ndarray:
        return host_array(source)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return allocate(shape, dtype, poisoned=self.strict)

    def copy(self, source: np.ndarray, *, out: np.ndarray) -> None:
        self.driver.refuse_capture("copy")
        if source.shape != out.shape:
            raise ValueError(f"cannot copy shape {source.shape} to shape {out.shape}")
        if self.strict and pages_of(source) is None:
            source = source.copy()  # its owner may change it before the stream gets here
        self.driver.launch(partial(np.copyto, out, source, casting="unsafe"))

    def to_host(self, array: np.ndarray) -> np.ndarray:
        self.driver.finish_current_stream()
        return array.copy()

    def extremes(self, array: np.ndarray) -> tuple[int, int]:
        self.driver.finish_current_stream()
        return int(array.min()), int(array.max())

    def flag_non_finite(self, values: np.ndarray, *, out: np.ndarray) -> None:
        def check() -> None:
            if not np.isfinite(values).all():
                out[0] = 1

        self.driver.launch(check)

    def read_files(self, extents: Sequence[Extent], on_read: Callable[[int], None]) -> None:
        self.driver.finish_current_stream()
        for extent in extents:
            with extent.path.open("rb") as file:
                file.seek(extent.offset)
                if file.readinto(extent.out.view(np.uint8).data) != extent.out.nbytes:
                    raise OSError(f"{extent.path} ends before byte {extent.offset + extent.out.nbytes:,}")
            on_read(extent.out.nbytes)

    def fill_normal(self, out: np.ndarray, *, mean: float, std: float, seed: int) -> None:
        def fill() -> None:
            out[...] = mean + std * np.random.default_rng(seed).standard_normal(out.shape, np.float32)

        self.driver.launch(fill)

    def quantized(self, format: WeightFormat, shape: tuple[int, int], dtype: DTypeLike, arena: Arena) -> Quantized:
        """Its arrays are the dequantised matrix, and an empty one that remembers the model's dtype."""
        if shape[0] % 64 or shape[1] % 64:
            raise ValueError(f"a quantised matrix's sizes must be multiples of 64, not {shape}")
        return Quantized(format, shape, (arena.empty(shape, np.float32), np.empty(0, dtype)))

    def quantized_bytes(self, format: WeightFormat, shape: tuple[int, int]) -> int:
        return 4 * shape[0] * shape[1]

    def pack(self, source: Source | np.ndarray, *, out: Quantized, first_row: int = 0) -> None:
        def write() -> None:
            rows = dequantize(source, out)
            if first_row % 64 or len(rows) % 64:
                raise ValueError(f"cannot pack {len(rows)} rows from row {first_row}: both must be multiples of 64")
            out.arrays[0][first_row : first_row + len(rows)] = rows

        self.driver.launch(write)

    def kv_block_bytes(self, shape: AttentionShape | LatentShape) -> int:
        return latent_attention.block_bytes(shape) if isinstance(shape, LatentShape) else attention.block_bytes(shape)

    def attention_ops(
        self, shape: AttentionShape | LatentShape, arena: Arena, *, max_rows: int, max_query_tokens: int = 1
    ) -> attention.ReferencePagedOps:
        if isinstance(shape, LatentShape):
            return latent_attention.ReferenceLatentOps(self.driver, shape, max_query_tokens)
        return attention.ReferenceAttentionOps(self.driver, shape, max_query_tokens)

    def deltanet_ops(self, shape: DeltaNetShape, arena: Arena, *, max_tokens: int) -> ReferenceDeltaNetOps:
        return ReferenceDeltaNetOps(self.driver, shape)

    def model_ops(self, shapes: GemmShapes, arena: Arena, *, max_tokens: int) -> ReferenceModelOps:
        return ReferenceModelOps(self.driver, shapes.vocab)

    def lora_ops(self, shapes: LoraShapes, arena: Arena) -> ReferenceLoraOps:
        return ReferenceLoraOps(self.driver, shapes, arena)

    def pooling_ops(self, dtype: DTypeLike) -> ReferencePoolingOps:
        return ReferencePoolingOps(self.driver)

    def collectives(self, group: Group, arena: Arena, *, gather_shape: tuple[int, int]) -> ReferenceCollectives:
        return ReferenceCollectives(self.driver, group)

    def draft_ops(self, dtype: DTypeLike) -> ReferenceDraftOps:
        return ReferenceDraftOps(self.driver)

    def sampling_ops(self, vocab: int, arena: Arena, *, max_rows: int) -> ReferenceSamplingOps:
        return ReferenceSamplingOps(self.driver, vocab)
