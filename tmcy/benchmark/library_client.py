"""Streams requests from an engine in this process."""

from __future__ import annotations

import time
from contextlib import aclosing

from tmcy.benchmark.load import Request, Send, Trace
from tmcy.pipeline import Pipeline
from tmcy.turbomind import TurboMind


def engine_sender(engine: TurboMind) -> Send:
    """For prompts that are token ids. It needs no tokenizer."""

    async def send(request: Request, trace: Trace) -> None:
        output = engine.create_request().forward(request.prompt, request.config)
        async for chunk in output.async_chunks():
            _note(trace, trace.output_tokens + len(chunk))
        trace.prompt_tokens, trace.cached_tokens = len(request.prompt), output.metrics.cached_tokens
        trace.error = output.error

    return send


def pipeline_sender(pipe: Pipeline) -> Send:
    """For any prompt. Tokenising it and decoding the answer count, as they do in a server."""

    async def send(request: Request, trace: Trace) -> None:
        pieces = pipe.async_stream_infer([request.prompt], request.config, request.templated, **request.arguments)
        async with aclosing(pieces):
            async for piece in pieces:
                if piece.generate_token_len > trace.output_tokens or not trace.pieces:
                    _note(trace, piece.generate_token_len)
        trace.prompt_tokens, trace.cached_tokens = piece.input_token_len, piece.cached_tokens
        trace.error = piece.error_message

    return send


def _note(trace: Trace, tokens_so_far: int) -> None:
    if not trace.pieces:
        trace.first_piece_tokens = tokens_so_far
    trace.pieces.append(time.monotonic())
    trace.output_tokens = tokens_so_far
