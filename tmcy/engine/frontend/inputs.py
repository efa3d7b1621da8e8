"""Checks a request's arrays and copies them, so that the caller may change or free its own at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.core import checks
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.request import LayerStates, OutputBuffers, Pooled
from tmcy.core.span import Span
from tmcy.core.token_ids import check_layout, check_range, host_ids
from tmcy.engine.frontend.prompt import Prompt
from tmcy.models.config import ModelConfig


class CallerArrays:
    """One request's device arrays, in and out. They come from the caller's allocator, on the caller's stream.

    The engine's streams may touch them only after `wait`, and the request holds them until it has
    ended. So neither side's allocator can hand their memory to someone else too early.
    Bad input raises ValueError.
    """

    def __init__(self, device: Device, model: ModelConfig) -> None:
        self._device = device
        self._model, self._shape = model, model.shape
        self._used = False
        self._sources: list[object] = []  # another library's allocator knows nothing of our copies
        self._device_ids: Array | None = None

    def read_prompt(self, input_ids: object, embeddings: object, ranges: object) -> Prompt:
        if isinstance(input_ids, list) or not self._device.holds(input_ids):
            ids, device_ids = host_ids(input_ids, self._shape.vocab), []
        else:
            device_ids = [Span(0, self._read_device_ids(input_ids))]
            ids = np.zeros(device_ids[0].end, np.int32)
        if embeddings is None and ranges is None:
            return Prompt.of(ids, device_ids)
        return Prompt.of(ids, device_ids, self._read_embeddings(embeddings, ranges, len(ids)))

    def make_outputs(
        self, config: GenerationConfig, pooling: PoolingParams | None, start: int, prompt_length: int, max_length: int
    ) -> OutputBuffers:
        """Arrays for the outputs of a turn whose input is at positions [start, prompt_length)."""
        shape, alternatives = self._shape, config.prompt_alternatives
        hidden_dtype = self._device.storage_dtype(shape.dtype)
        end = max(prompt_length, max_length - 1)  # the last token sampled is never an input

        def rows(mode: str | None, width: int, dtype: np.dtype) -> Span | None:
            first = start if mode == "all" else prompt_length - 1
            return Span(first, self._empty((end - first, width), dtype)) if mode else None

        scores = layers = None
        if alternatives is not None:
            first, entries = start + max(0, config.logprob_start_len), 1 + min(alternatives, shape.vocab)
            if first >= prompt_length:
                raise ValueError(
                    f"logprob_start_len is {config.logprob_start_len}, but the input has {prompt_length - start} tokens"
                )
            scores = Span(first, self._empty((prompt_length - first - 1, entries, 2), np.dtype(np.int32)))
        if config.output_hidden_states:
            first, depths = start if config.output_hidden_states == "all" else prompt_length - 1, self._depths(config)
            layers = LayerStates(
                first, end, depths, self._empty((len(depths), end - first, shape.hidden), hidden_dtype)
            )
        return OutputBuffers(
            logits=rows(config.output_logits, shape.vocab, np.dtype(np.float32)),
            hidden=rows(config.output_last_hidden_state, shape.hidden, hidden_dtype),
            scores=scores,
            layers=layers,
            pooled=self._make_pooled(pooling, start, prompt_length) if pooling else None,
        )

    def mark(self) -> bool:
        """Note how far the caller's stream has come. False if there is nothing to wait for."""
        if not self._used:
            return False
        with self._device.activate():
            stream = self._device.current_stream()
            if self._device_ids is None and stream.done:
                return False
            self._event = self._device.event()
            self._device.driver.record(self._event.ptr, stream.ptr)
        return True

    def wait(self) -> None:
        """Block until the caller's stream has reached the mark, then check the ids that are on the device."""
        self._device.driver.synchronize(self._event.ptr)
        if self._device_ids is not None:
            check_range(*self._device.extremes(self._device_ids), self._shape.vocab)

    def download_ids(self) -> np.ndarray | None:
        """After `wait`, the ids that came on the device, if any did."""
        return None if self._device_ids is None else self._device.to_host(self._device_ids)

    def _depths(self, config: GenerationConfig) -> tuple[int, ...]:
        depths = range(self._model.layers + 1)
        for index in config.hidden_layers or ():
            checks.integer("an index in hidden_layers", index, -len(depths), len(depths) - 1)
        return tuple(depths[index] for index in config.hidden_layers or depths)

    def _make_pooled(self, params: PoolingParams, start: int, end: int) -> Pooled:
        hidden, score_layers = self._shape.hidden, self._model.score_layers
        if params.score and not score_layers:
            raise ValueError("this model has no score head")
        if start + params.start >= end:
            raise ValueError(f"pooling starts at token {params.start}, but the input has {end - start}")
        widths = [checks.integer("dimensions", params.dimensions or hidden, 1, hidden)]
        widths += [layer.outputs for layer in score_layers if params.score]
        vectors = tuple(self._empty((width,), np.dtype(np.float32)) for width in widths)
        return Pooled(end - 1 if params.method == "last" else start + params.start, end, params, vectors)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        self._used = True
        with self._device.activate():
            return self._device.empty(shape, dtype)

    def _adopt(self, name: str, source: object) -> Array:
        try:
            with self._device.activate():
                array = self._device.adopt(source)
        except TypeError as error:
            raise ValueError(f"{name}: {error}") from None
        self._sources.append(array)
        return array

    def _copy(self, source: Array, dtype: np.dtype) -> Array:
        copy = self._empty(source.shape, dtype)
        with self._device.activate():
            self._device.copy(source, out=copy)
        return copy

    def _read_device_ids(self, source: object) -> Array:
        ids = self._adopt("input_ids", source)
        check_layout(ids)
        ids = self._device_ids = self._copy(ids, ids.dtype)  # narrowing first would hide an id like 2**32
        return ids if ids.dtype == np.int32 else self._copy(ids, np.dtype(np.int32))

    def _read_embeddings(self, source: object, ranges: object, length: int) -> list[Span]:
        if source is None or ranges is None:
            raise ValueError("input_embeddings and input_embedding_ranges must be given together")
        bounds = self._read_ranges(ranges, length)
        if not isinstance(source, (list, tuple)):
            rows = self._read_rows("input_embeddings", source, sum(end - start for start, end in bounds))
            offsets = np.cumsum([0, *(end - start for start, end in bounds)]).tolist()
            parts = [rows[first:last] for first, last in zip(offsets, offsets[1:], strict=False)]
        elif len(source) == len(bounds):
            counts = (end - start for start, end in bounds)
            parts = [self._read_rows(f"input_embeddings[{i}]", source[i], count) for i, count in enumerate(counts)]
        else:
            raise ValueError(f"input_embeddings is a list of {len(source)} arrays, but there are {len(bounds)} ranges")
        return [Span(start, part) for (start, _), part in zip(bounds, parts, strict=True) if len(part)]

    def _read_rows(self, name: str, source: object, count: int) -> Array:
        rows = self._adopt(name, source)
        if rows.shape != (count, self._shape.hidden):
            raise ValueError(f"{name} must have shape {(count, self._shape.hidden)} for its ranges, not {rows.shape}")
        if "float" not in rows.dtype.name:
            raise ValueError(f"{name} must be floating point, not {rows.dtype}")
        return self._copy(rows, self._device.storage_dtype(self._shape.dtype))

    def _read_ranges(self, ranges: Any, length: int) -> list[tuple[int, int]]:
        name = "input_embedding_ranges"
        if not isinstance(ranges, Sequence):
            array = self._adopt(name, ranges)
            with self._device.activate():
                ranges = (self._device.to_host(array) if self._device.holds(array) else array).tolist()
        try:
            pairs = [(start, end) for start, end in ranges]
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a list of (start, end) pairs, not {checks.show(ranges)}") from None
        bounds = [
            (checks.integer(f"a start in {name}", a, 0), checks.integer(f"an end in {name}", b, 0)) for a, b in pairs
        ]
        reached = 0
        for start, end in bounds:
            if not reached <= start <= end <= length:
                raise ValueError(
                    f"{name} must be ascending, disjoint and within the {length} input ids: ({start}, {end})"
                )
            reached = end
        return bounds
