"""/v1/chat/completions."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tmcy.pipeline import Pipeline, Response
from tmcy.pipeline.job import Job
from tmcy.serve.exchange import LEAST_LOGPROB, Exchange, Json, ranked
from tmcy.serve.protocol import ChatRequest, Tool
from tmcy.text.tool_calls import PARSERS, BareCalls, TaggedCalls, ToolCallParser, call_schema


class ChatExchange(Exchange):
    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def __init__(
        self, request: ChatRequest, pipe: Pipeline, defaults: Mapping[str, Any], tool_call_parser: str | None
    ) -> None:
        super().__init__(request, pipe, {**defaults, "max_new_tokens": None})
        self._parser_name = tool_call_parser
        self._new_parser: Callable[[], ToolCallParser] | None = None
        self._parsers: dict[int, ToolCallParser] = {}  # these three are by choice
        self._calls: Counter[int] = Counter()
        self._opened: set[int] = set()

    def prompt_jobs(self) -> list[Job]:
        request = self.request
        if request.top_logprobs and not request.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        config = request.generation_config(self.defaults, logprobs=logprobs, **self._set_up_tools())
        variables = request.model_dump(include={"tools", "enable_thinking", "reasoning_effort"}, exclude_none=True)
        if request.tool_choice == "none" or not request.tools:
            variables.pop("tools", None)
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
        return [self.pipe.job_maker.make(messages, config, True, variables | (request.chat_template_kwargs or {}))]

    def choice(self, whole: Response) -> Json:
        content, calls = self._split(whole)
        message: Json = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": [_without_index(call) for call in calls]}
        return self._entry(whole, "message", message)

    def chunk_choices(self, piece: Response) -> list[Json]:
        content, calls = self._split(piece)
        delta: Json = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = calls
        entries = [self._entry(piece, "delta", delta)] if delta or piece.logprobs or piece.finish_reason else []
        if piece.choice not in self._opened:
            self._opened.add(piece.choice)
            role = {"role": "assistant", "content": ""}
            entries.insert(0, {"index": piece.choice, "delta": role, "logprobs": None, "finish_reason": None})
        return entries

    def _set_up_tools(self) -> dict[str, Any]:
        """Chooses how calls will be found in the answer, and returns the generation settings that this needs."""
        request, choice = self.request, self.request.tool_choice
        offered = {tool.function.name: tool.function.parameters for tool in request.tools or ()}
        if isinstance(choice, Tool):
            name = choice.function.name
            if name not in offered:
                raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
            offered = {name: offered[name]}
        if choice in (None, "auto", "none"):
            if choice == "none" or not offered:
                return {}
            if self._parser_name is None:
                raise ValueError(
                    "this model's chat template teaches no known form of tool call; "
                    'set tool_choice to "required" or to a tool, or start the server with --tool-call-parser'
                )
            self._new_parser = partial(PARSERS[self._parser_name], offered)
            tokenizer = self.pipe.tokenizer
            tag = tokenizer.added_ids.get(TaggedCalls.OPEN)
            return {"skip_special_tokens": False} if tag is not None and not tokenizer.plain_spellings[tag] else {}
        if not offered:
            raise ValueError('tool_choice is "required", but there are no tools')
        if (request.response_format or {}).get("type") not in (None, "text"):
            raise ValueError("response_format cannot be combined with a tool_choice that forces a call")
        self._new_parser = partial(BareCalls, offered)
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": call_schema(offered)}}}

    def _split(self, piece: Response) -> tuple[str, list[Json]]:
        """The prose and the tool calls that this piece completes."""
        if self._new_parser is None:
            return piece.text, []
        if piece.choice not in self._parsers:
            self._parsers[piece.choice] = self._new_parser()
        parser = self._parsers[piece.choice]
        content, calls = "", []
        for part in parser.push(piece.text) + (parser.finish() if piece.finish_reason else []):
            if isinstance(part, str):
                content += part
            elif self.request.parallel_tool_calls is not False or not self._calls[piece.choice]:
                function = {"name": part.name, "arguments": part.arguments}
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
                calls.append({"index": self._calls[piece.choice], **call})
                self._calls[piece.choice] += 1
        return content, calls

    def _entry(self, piece: Response, key: str, message: Json) -> Json:
        reason = "tool_calls" if piece.finish_reason == "stop" and self._calls[piece.choice] else piece.finish_reason
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {
                "content": [self._scored(*entry) for entry in zip(piece.token_ids, piece.logprobs, strict=True)]
            }
        return {"index": piece.choice, key: message, "logprobs": logprobs, "finish_reason": reason}

    def _scored(self, token: int, scores: dict[int, float]) -> Json:
        top = [self._token(*entry) for entry in ranked(scores)[: self.request.top_logprobs or 0]]
        return self._token(token, max(scores[token], LEAST_LOGPROB)) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self.token_text(token), "logprob": logprob, "bytes": [*self.pipe.tokenizer.spellings[token]]}


def _without_index(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != "index"}
