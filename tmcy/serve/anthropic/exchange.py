"""From an answer's blocks to a message's, and the events that build them."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.anthropic.schema import MessagesRequest
from tmcy.serve.core.blocks import Block, BlockExchange
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.wire import Json, encode_json, named_event

SIGNATURE = "tmcy"
"""Clients send a thinking block back only if it has a signature. The server never reads one."""

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesExchange(BlockExchange):
    request: MessagesRequest

    def job(self) -> Job:
        request = self.request
        config = request.generation_config(
            self.service.defaults,
            max_new_tokens=request.max_tokens,
            stop_words=request.stop_sequences,
            response_format=request.response_format(),
        )
        return self.service.chat_job(request.chat(), config)

    def body(self, finished: Sequence[Response]) -> str:
        [whole] = finished
        self.events(whole)
        content = [_content(block) for block in self.blocks]
        return encode_json(self._message(whole) | self._ending(whole) | {"content": content, "usage": _usage(whole)})

    def started(self, first: Response) -> str:
        return named_event("message_start", message=self._message(first))

    def opened(self, block: Block) -> str:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_event("content_block_start", index=block.index, content_block=content)

    def extended(self, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return named_event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: Block, cut_short: bool) -> str:
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        events = named_event("content_block_delta", index=block.index, delta=signature) * (block.kind == "reasoning")
        return events + named_event("content_block_stop", index=block.index)

    def last_events(self, finished: Sequence[Response]) -> str:
        [last] = finished
        return named_event("message_delta", delta=self._ending(last), usage=_usage(last)) + named_event("message_stop")

    def error_events(self, error: ApiError) -> str:
        return named_event("error", error=error_body(error)["error"])

    def _message(self, first: Response) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": first.input_token_len, "output_tokens": 0},
        }

    def _ending(self, last: Response) -> Json:
        calls = [block for block in self.blocks if block.kind == "call"]
        stop_sequence = last.stop_string if last.stop_string in (self.request.stop_sequences or ()) else None
        if last.finish_reason == "abort":
            reason = "pause_turn"  # sending the message back continues it
        elif last.finish_reason == "length":
            is_full = last.generate_token_len < self.request.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif stop_sequence is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if calls and all(call.arguments() is not None for call in calls) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence, "weight_version": last.weight_version}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments() or {}}


def _usage(last: Response) -> Json:
    """Here the input tokens are only those that did not come from the cache."""
    return {
        "input_tokens": last.input_token_len - last.cached_tokens,
        "cache_read_input_tokens": last.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": last.generate_token_len,
    }
