"""Streams requests from an engine in this process."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import aclosing
from itertools import cycle
from typing import Any

from tmcy.benchmark.load import Request, Send, Trace
from tmcy.pipeline import Pipeline
from tmcy.turbomind import TurboMind


def engine_sender(engine: TurboMind) -> Send:
    """For prompts that are token ids. It needs no tokenizer. Requests take the engine's adapters in turn."""
    adapters = _adapters_in_turn(engine)

    async def send(request: Request, trace: Trace) -> None:
        output = engine.create_request().forward(request.prompt, request.config, adapter_name=next(adapters))
        async for chunk in output.async_chunks():
            _note(trace, trace.output_tokens + len(chunk))
        trace.prompt_tokens, trace.cached_tokens = len(request.prompt), output.metrics.cached_tokens
        trace.error = output.error

    return send


def pipeline_sender(pipe: Pipeline) -> Send:
    """For any prompt. Tokenising it and decoding the answer count, as they do in a server."""
    adapters = _adapters_in_turn(pipe.engine)

    async def send(request: Request, trace: Trace) -> None:
        arguments: dict[str, Any] = {"adapter_name": next(adapters)} | request.arguments
        pieces = pipe.async_stream_infer([request.prompt], request.config, request.templated, **arguments)
        async with aclosing(pieces):
            async for piece in pieces:
                if piece.generate_token_len > trace.output_tokens or not trace.pieces:
                    _note(trace, piece.generate_token_len)
        trace.prompt_tokens, trace.cached_tokens = piece.input_token_len, piece.cached_tokens
        trace.error = piece.error_message

    return send


def _adapters_in_turn(engine: TurboMind) -> Iterator[str | None]:
    return cycle(engine.adapter_names or [None])


def _note(trace: Trace, tokens_so_far: int) -> None:
    if not trace.pieces:
        trace.first_piece_tokens = tokens_so_far
    trace.pieces.append(time.monotonic())
    trace.output_tokens = tokens_so_far
