"""A request inside the engine: what it asks for, and how it stands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.sampling_params import PackedSamplingParams
from tmcy.core.span import Span
from tmcy.core.status import Status
from tmcy.runtime.progress import Ending, Progress

Range = tuple[int, int]
"""The positions from the first up to the second."""

_ENDINGS: dict[int, tuple[Status, str | None]] = {
    Ending.RUNNING: (Status.OK, None),
    Ending.STOP: (Status.FINISH, "stop"),
    Ending.LENGTH: (Status.FINISH, "length"),
    Ending.CANCELLED: (Status.CANCEL, "abort"),
}

_ERRORS: dict[int, str] = {
    Ending.NOT_FINITE: "the model gave NaN or infinity; if it runs in float16, try dtype='bfloat16'",
    Ending.NOTHING_ALLOWED: "every token is forbidden, by bad_token_ids, min_new_tokens or the grammar",
}


class CacheSalt(NamedTuple):
    """Requests share cached blocks only if they agree on `id`, `variant` and `adapter`.

    Attributes:
        id: who may share: everyone, those with one `cache_salt`, one session, or this request alone.
        variant: how the blocks are computed; see `ModelConfig.cache_variant`.
        transient: no later request has this id, so its blocks are freed when it ends.
        resumed: earlier requests may have left blocks under the id.
        adapter: the id of the LoRA adapter that the request runs with, or 0. Each load takes a new one.
    """

    id: int = 0
    variant: int = 0
    transient: bool = False
    resumed: bool = False
    adapter: int = 0


class OutputRanges(NamedTuple):
    """The positions for which the caller wants each kind of output, if any. See `OutputBuffers`."""

    logits: Range | None = None
    hidden: Range | None = None
    scores: Range | None = None
    layers: Range | None = None
    pooled: Range | None = None

    @property
    def bounds(self) -> Range | None:
        """The least range that holds them all."""
        ranges = [each for each in self if each and each[0] < each[1]]
        return (min(start for start, _ in ranges), max(end for _, end in ranges)) if ranges else None


class LayerStates(NamedTuple):
    """`array` is [depths, positions, hidden]: the stream at [start, end) after as many layers as each depth says."""

    start: int
    end: int
    depths: tuple[int, ...]
    array: Array


class Pooled(NamedTuple):
    """One vector from the positions [start, end).

    Attributes:
        vectors: float32. The pooled state, and then the output of each layer of a score head. The last is the result.
    """

    start: int
    end: int
    params: PoolingParams
    vectors: tuple[Array, ...]


class OutputBuffers(NamedTuple):
    """The caller's device arrays for one request's outputs.

    Attributes:
        logits: float32 [positions, vocabulary].
        hidden: [positions, hidden], after the final norm.
        scores: `LOGPROB` entries [positions, 1 + n, 2] for the token after each position.
    """

    logits: Span | None = None
    hidden: Span | None = None
    scores: Span | None = None
    layers: LayerStates | None = None
    pooled: Pooled | None = None

    @property
    def ranges(self) -> OutputRanges:
        return OutputRanges(*((span.start, span.end) if span else None for span in self))


class RequestSpec(NamedTuple):
    """What a request asks the model to do. It is plain data, which `HostComm` can send to another rank.

    Attributes:
        prompt_ids: int32, a session's history included. An id that came on the device is 0 here,
            unless other ranks need it.
        cache_keys: what the prefix cache compares: each id, or where the host does not know the input,
            a negative number that no other input has.
        embedding_ranges: ascending ranges whose embeddings come from the caller.
        recompute: see `ModelConfig.recomputation`.
    """

    ticket: int
    prompt_ids: np.ndarray
    cache_keys: np.ndarray
    sampling: PackedSamplingParams
    salt: CacheSalt = CacheSalt()
    priority: int = 0
    embedding_ranges: tuple[Range, ...] = ()
    output_ranges: OutputRanges = OutputRanges()
    recompute: tuple[int, int] | None = None

    @property
    def upload_bytes(self) -> int:
        """What its ADD stages: the ids, two zeros that modules start from, its adapter and the sampling parameters."""
        return self.prompt_ids.nbytes + 16 + self.sampling.nbytes

    @property
    def eager_until(self) -> int:
        """Positions before this cannot be computed by a graph: they read or write the caller's arrays in mid-pass."""
        layers = self.output_ranges.layers
        return max(self.embedding_ranges[-1][1] if self.embedding_ranges else 0, layers[1] if layers else 0)


@dataclass(eq=False)
class RequestState:
    """One request on one rank, from its submission on.

    Invariants:
        - `spec`, the arrays and the matcher are set before it can get a slot, and stay until it has ended.
        - While it has a slot, only the step loop writes `progress`, and only the loop ends it.
        - `progress.ending` is set once and last: after `failure`, the tokens and the outputs.
        - prompt_length + progress.generated <= spec.sampling.max_length.
        - Only a model's first rank has the arrays and the matcher.

    Attributes:
        device_ids, embeddings: the engine's own copies of the inputs that are on the device.
        matcher: its place in its grammar.
        failure: why it has ended, or will end, as FAILED.
    """

    progress: Progress
    spec: RequestSpec | None = None
    prompt_length: int = 0
    wants_logprobs: bool = False
    device_ids: tuple[Span, ...] = ()
    embeddings: tuple[Span, ...] = ()
    outputs: OutputBuffers = OutputBuffers()
    matcher: Any = None
    weight_version: int | None = None
    failure: tuple[Status, str] | None = None

    @property
    def status(self) -> Status:
        ending = self.progress.ending
        if ending == Ending.FAILED and self.failure:
            return self.failure[0]
        return _ENDINGS[ending][0] if ending in _ENDINGS else Status.FAIL

    @property
    def seq_len(self) -> int:
        """The history, the input and the generated tokens. It is 0 for a request that never ran, or failed."""
        ran = self.progress.metrics.scheduled_time and self.status in (Status.OK, Status.FINISH, Status.CANCEL)
        return self.prompt_length + self.progress.generated if ran else 0

    def explain(self, ending: int) -> tuple[str | None, str | None]:
        """The finish reason and the error that an `Ending` of this request stands for."""
        if ending in _ENDINGS:
            return _ENDINGS[ending][1], None
        return "error", self.failure[1] if ending == Ending.FAILED and self.failure else _ERRORS.get(ending)

    def set_spec(self, spec: RequestSpec) -> RequestState:
        self.spec, self.prompt_length = spec, len(spec.prompt_ids)
        self.wants_logprobs = spec.sampling.logprob_entries > 0
        return self

    def fail(self, message: str) -> None:
        """Have the step loop end the request with an error."""
        self.failure = self.failure or (Status.FAIL, message)
        self.progress.interrupt(Ending.FAILED)

    def drop_inputs(self) -> None:
        """After its end, keep only what the caller can read."""
        self.spec, self.device_ids, self.embeddings, self.matcher = None, (), (), None
