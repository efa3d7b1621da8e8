"""From an answer's blocks to a response's output items, and the events that build them."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.blocks import Block, BlockExchange
from tmcy.serve.core.errors import ApiError, error_body
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json, encode_json, named_event
from tmcy.serve.responses.schema import ResponsesRequest
from tmcy.serve.responses.tools import CUSTOM_INPUT, Custom, WebSearch, callable_tools

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


class ResponsesExchange(BlockExchange):
    request: ResponsesRequest

    def __init__(self, request: ResponsesRequest, service: Service) -> None:
        super().__init__(request, service)
        self._id = uuid.uuid4().hex
        self._created = int(time.time())
        self._sequence = itertools.count()
        self._items: list[Json] = []  # those that are closed

    def job(self) -> Job:
        request = self.request
        if request.top_logprobs or "message.output_text.logprobs" in request.include:
            raise ValueError("logprobs are not implemented for this route; use /v1/chat/completions")
        self._config = request.generation_config(
            self.service.defaults,
            max_new_tokens=request.max_output_tokens,
            response_format=request.text.response_format(),
        )
        self._tools = callable_tools(request.tools)
        if any(isinstance(tool, WebSearch) for tool in request.tools):
            self.service.log.once("the hosted tool web_search is left out of prompts, since this server cannot run it")
        return self.service.chat_job(request.chat(), self._config)

    def body(self, finished: Sequence[Response]) -> str:
        self.events(finished[0])
        return encode_json(self._final_response(finished[0]))

    def started(self, first: Response) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def opened(self, block: Block) -> str:
        events = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            events += self._event("content_part.added", **self._place(block), part=_part(block))
        return events

    def extended(self, block: Block, text: str) -> str:
        return "" if self._is_custom(block) else self._text_event(block, "delta", delta=text)

    def closed(self, block: Block, cut_short: bool) -> str:
        if self._is_custom(block):  # its input is inside JSON, so it is sent whole
            text = _custom_input(block)
            cut_short, place = text is None, self._place(block)
            events = self._event("custom_tool_call_input.delta", **place, delta=text or "")
            events += self._event("custom_tool_call_input.done", **place, input=text or "")
        elif block.kind == "call":
            cut_short = block.arguments() is None
            events = self._text_event(block, "done", name=self._tools[block.name].name, arguments=block.text)
        else:
            events = self._text_event(block, "done", text=block.text)
            events += self._event("content_part.done", **self._place(block), part=_part(block))
        self._items.append(self._item(block, "incomplete" if cut_short else "completed"))
        return events + self._event("output_item.done", output_index=block.index, item=self._items[-1])

    def last_events(self, finished: Sequence[Response]) -> str:
        response = self._final_response(finished[0])
        return self._event("completed" if response["status"] == "completed" else "incomplete", response=response)

    def error_events(self, error: ApiError) -> str:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        details = {"code": error.code, "message": error.message, "param": error.param}
        events = named_event("error", sequence_number=next(self._sequence), **details, **error_body(error))
        return events + self._event("failed", response=self._response("failed") | {"error": cause})

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and isinstance(self._tools[block.name], Custom)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _text_event(self, block: Block, stage: str, **fields: Any) -> str:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_EVENT_STEMS[block.kind]}.{stage}", **self._place(block), **fields, **logprobs)

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        if block.kind == "call":
            item |= self._tools[block.name].model_dump(include={"name", "namespace"}, exclude_none=True)
            item["call_id"] = block.call_id
            if self._is_custom(block):
                return item | {"type": "custom_tool_call", "input": _custom_input(block) or ""}
            return item | {"type": "function_call", "arguments": block.text}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _response(self, status: str) -> Json:
        request = self.request
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
        return request.model_dump(include=echoed | {"tool_choice"}, by_alias=True) | {
            "tools": [tool.model_dump(exclude_none=True) for tool in request.tools if not isinstance(tool, WebSearch)],
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": request.model or self.service.settings.model_name,
            "status": status,
            "output": self._items,
            "temperature": self._config.temperature,
            "top_p": self._config.top_p,
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def _final_response(self, last: Response) -> Json:
        prompt, output = last.input_token_len, last.generate_token_len
        thoughts = [block.text for block in self.blocks if block.kind == "reasoning"]
        reasoning = sum(len(self.service.pipe.tokenizer.encode(text, False)) for text in thoughts)
        return self._response(_STATUSES[last.finish_reason or "stop"]) | {
            "incomplete_details": {"reason": "max_output_tokens"} if last.finish_reason == "length" else None,
            "weight_version": last.weight_version,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": min(reasoning, output)},
                "total_tokens": prompt + output,
            },
        }


def _custom_input(block: Block) -> str | None:
    """None if the call was cut off, or has no such text."""
    text = (block.arguments() or {}).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else None


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
