"""The seam between the engine and the hardware.

`Device` is memory and ordering. `ModelOps`, `AttentionOps` and `SamplingOps` are the mathematics: each op is queued
on the calling thread's current stream, writes to arrays that the caller owns and allocates nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tmcy.backend.attention import AttentionShape
from tmcy.backend.collectives import Collectives, Group
from tmcy.backend.deltanet import DeltaNetOps, DeltaNetShape
from tmcy.backend.draft_ops import DraftOps
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.layouts import Array, SlotState, StepPlan
from tmcy.backend.lora import LoraOps, LoraShapes
from tmcy.backend.model_ops import GemmShapes, ModelOps
from tmcy.backend.pooling import PoolingOps
from tmcy.backend.quantized import Quantized, Source, WeightFormat

if TYPE_CHECKING:
    from tmcy.runtime.driver import Driver


@dataclass(frozen=True)
class Extent:
    """The bytes of a contiguous array, found at an offset in a file."""

    path: Path
    offset: int
    out: Array


class Handle(Protocol):
    """A stream, event or graph. `Driver` takes its `ptr`, valid while the object lives."""

    @property
    def ptr(self) -> int: ...


class Stream(Handle, Protocol):
    @property
    def done(self) -> bool:
        """Whether all the work that has been queued on it has ended."""


class Arena(Protocol):
    """Device memory whose addresses stay put while its pages come and go.

    The caller sees to it that no queued work touches the arena when it is released or closed. Every
    method has taken effect on return, and repeating `release`, `restore` or `close` is harmless.
    """

    @property
    def nbytes(self) -> int:
        """The device memory that the arena holds when resident."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate. Raises MemoryError, naming the size, when the device has no room."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array that is zero now and after each `restore` of discarded contents."""

    def release(self, *, keep: bool) -> None:
        """Give the pages back, after saving their contents on the host if `keep`."""

    def restore(self) -> None:
        """Take pages again, and put back what was kept. On MemoryError it stays released."""

    def close(self) -> None:
        """Free everything for good. Arrays that outlive this must not be read."""


class SamplingOps(Protocol):
    """Generation's mathematics.

    Logits are contiguous float32 [rows, padded vocabulary], of which only the vocabulary is read.
    `samples` is `StepPlan.samples`; its padding rows are skipped.
    """

    def derive_positions(self, rows: Array, state: SlotState, *, samples: Array, plan: StepPlan | None) -> None:
        """From `Row` records, write `samples`, and the plan's tokens and the positions of its decode work.

        This is a step's first op: it starts only when all earlier work has ended.
        """

    def process(self, logits: Array, samples: Array, state: SlotState, masks: Array | None, *, out: Array) -> None:
        """Apply biases, the repetition penalty, presence and frequency, then bans and masks (-inf).

        `masks` is int32 [rows, ceil(vocabulary / 32)], read for guided rows only; a set bit allows
        its token. A NaN or +inf logit stays so, even if its token is forbidden.
        """

    def sample(
        self,
        logits: Array,
        samples: Array,
        state: SlotState,
        *,
        sampled: Array,
        cutoffs: Array,
        all_cutoffs: bool = True,
    ) -> None:
        """Apply temperature, top-k, top-p and min-p, and sample.

        The result is the surviving token with the largest (logit - max) / temperature + noise, the
        lowest id among equals. Token t's noise is -ln(-ln u), where u = ((w >> 9) + 0.5) / 2²³ and
        w is word t % 4 of Philox4x32-10 with counter (t // 4, length, 0, 0) and key (seed's low
        half, seed's high half). A greedy row has no noise.

        Args:
            sampled: a `SAMPLED_TOKEN` for each row. The outcome is CONTINUE, or a failure with token 0.
            cutoffs: float32 [rows]. Exactly the logits at or above it survived.
            all_cutoffs: if false, only rows with `processed_logprobs` get a cutoff, which is faster.
        """

    def commit(self, samples: Array, state: SlotState, *, sampled: Array) -> None:
        """Write each sampled token to history[slot, length], and set the slot's length.

        CONTINUE becomes STOP, or else LENGTH, if due. A failed row adds nothing to the length. A sequence's later rows
        become DISCARDED from the first whose predecessor did not continue with the draft in the history.
        """

    def logprobs(
        self,
        raw: Array,
        processed: Array,
        samples: Array,
        state: SlotState,
        sampled: Array,
        cutoffs: Array,
        *,
        out: Array,
    ) -> None:
        """For rows that ask, write 1 + n `LOGPROB` entries at out[logprobs_at]; `out` is [entries, 2].

        The first is the sampled token. The n likeliest follow, by falling logit and then rising id;
        n is at most the vocabulary. Tokens that could not be sampled have -inf, and which of those
        fill the list is unspecified. A greedy row's processed distribution is all on its token.
        """

    def score(self, logits: Array, targets: Array, *, out: Array) -> None:
        """Like raw `logprobs`, with int32 `targets` [rows] as the sampled tokens; `out` is [rows, 1 + n, 2]."""


class Device(Protocol):
    """One device. Call its methods, and those of what it makes, inside `activate()`."""

    @property
    def kind(self) -> Literal["cuda", "cpu"]: ...

    @property
    def name(self) -> str:
        """For people: "NVIDIA H100 80GB HBM3"."""

    @property
    def driver(self) -> Driver:
        """Copies, events and graph replay by address, callable without the GIL."""

    def activate(self, stream: Handle | None = None) -> AbstractContextManager[object]:
        """Make this device, and `stream` if given, current on this thread; restore both on exit."""

    def storage_dtype(self, dtype: DTypeLike) -> np.dtype:
        """The dtype that a float16 or bfloat16 model is held in: itself, or float32 on the CPU."""

    def free_bytes(self) -> int: ...

    def arena(self) -> Arena: ...

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Host memory for asynchronous copies, freed with its last view."""

    def stream(self) -> Handle:
        """A new stream, which does not wait for the default stream."""

    def current_stream(self) -> Stream:
        """This thread's stream: outside the engine, the caller's own."""

    def event(self) -> Handle: ...

    def capture(self, work: Callable[[], None]) -> Handle:
        """Record the ops that `work` queues as a graph, without running them. Ops only: no `copy`."""

    def address(self, array: Array) -> int:
        """The first byte of a device array or of a `pinned` one."""

    def holds(self, source: object) -> bool:
        """Whether `source` is a DLPack array in GPU memory. Never, on the CPU."""

    def adopt(self, source: object) -> Array:
        """View any NumPy or DLPack array, bfloat16 too, without a copy.

        GPU memory becomes an `Array` ordered before later work on the current stream; host memory
        becomes a NumPy array. Anything else is a TypeError.
        """

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An array from the caller's allocator, for the current stream. It outlives the engine."""

    def copy(self, source: Array, *, out: Array) -> None:
        """Queue out[...] = source, for equal shapes and any strides and dtypes.

        A host source of a GPU copy has been read on return. That may wait for the stream, so the
        step loop sends host data through `driver` instead.
        """

    def to_host(self, array: Array) -> np.ndarray:
        """Wait for the current stream and return a copy."""

    def extremes(self, array: Array) -> tuple[int, int]:
        """Wait for the current stream and return an integer array's minimum and maximum."""

    def flag_non_finite(self, values: Array, *, out: Array) -> None:
        """Queue setting the int32 out[0] to 1 if a contiguous array holds NaN or infinity."""

    def read_files(self, extents: Sequence[Extent], on_read: Callable[[int], None]) -> None:
        """Fill arrays from files as fast as the machine can. Complete on return.

        `on_read` gets the size of each piece that has arrived, on any thread.
        """

    def fill_normal(self, out: Array, *, mean: float, std: float, seed: int) -> None:
        """Queue filling a contiguous array with normal draws."""

    def quantized(self, format: WeightFormat, shape: tuple[int, int], dtype: DTypeLike, arena: Arena) -> Quantized:
        """Allocate a matrix for a model of that 16-bit dtype. Both sizes are multiples of 64."""

    def quantized_bytes(self, format: WeightFormat, shape: tuple[int, int]) -> int:
        """What `quantized` takes from its arena."""

    def pack(self, source: Source | Array, *, out: Quantized, first_row: int = 0) -> None:
        """Queue writing a source's rows, from `first_row` on. That and their number are multiples of 64.

        An array is a contiguous matrix in the model's storage dtype, to be quantised.
        """

    def kv_block_bytes(self, shape: AttentionShape | LatentShape) -> int:
        """What one block of one layer's cache takes: a multiple of 16."""

    def attention_ops(
        self, shape: AttentionShape | LatentShape, arena: Arena, *, max_rows: int, max_query_tokens: int = 1
    ) -> Any:
        """The shape's `AttentionOps` or `LatentOps`.

        Like `model_ops`, for steps of that many decoding sequences with that many tokens each.
        """

    def deltanet_ops(self, shape: DeltaNetShape, arena: Arena, *, max_tokens: int) -> DeltaNetOps:
        """Like `model_ops`."""

    def model_ops(self, shapes: GemmShapes, arena: Arena, *, max_tokens: int) -> ModelOps:
        """Compile kernels and take scratch from `arena`, for steps of that many tokens.

        Raises ValueError, naming the size, for a shape that the backend cannot run.
        """

    def lora_ops(self, shapes: LoraShapes, arena: Arena) -> LoraOps:
        """Like `model_ops`."""

    def pooling_ops(self, dtype: DTypeLike) -> PoolingOps:
        """For a model of that 16-bit dtype."""

    def collectives(self, group: Group, arena: Arena, *, gather_shape: tuple[int, int]) -> Collectives:
        """Connect the ranks of `group`, which all call this. No `all_gather` has a larger result than that shape."""

    def draft_ops(self, dtype: DTypeLike) -> DraftOps:
        """For models of that 16-bit dtype."""

    def sampling_ops(self, vocab: int, arena: Arena, *, max_rows: int) -> SamplingOps: ...
