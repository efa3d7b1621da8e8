"""Streams requests from any server with OpenAI's API. Each running request has a thread and a connection."""

from __future__ import annotations

import asyncio
import json
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from tmcy.benchmark.load import Request, Send, Trace
from tmcy.core.generation_config import GenerationConfig

_MAX_RUNNING = 4096
_SILENCE_SECONDS = 600
_DEFAULTS = vars(GenerationConfig())
_WIRE_NAMES = {"random_seed": "seed", "stop_words": "stop", "min_new_tokens": "min_tokens"}


@dataclass(frozen=True)
class Server:
    """Where requests go.

    Attributes:
        url: Its base, as OpenAI's client takes it. One without a path gets /v1.
        extra_body: Fields added to every request. A None removes one.
    """

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"the URL must be like http://HOST:PORT/v1, not {self.url!r}")

    def context_length(self) -> int | None:
        """What the server's list of models says, if it has one. Raises ValueError if it cannot be reached."""
        try:
            with self._exchange("/models", None, set()) as response:
                listing = response.read()
        except (OSError, HTTPException) as error:
            raise ValueError(f"cannot reach {self.url}: {error}") from None
        with suppress(ValueError, LookupError, TypeError):
            return next(
                (int(card["max_model_len"]) for card in json.loads(listing)["data"] if card["id"] == self.model), None
            )
        return None

    @contextmanager
    def sender(self) -> Iterator[Send]:
        """Leaving the context early, as on Ctrl-C, hangs up on what is running."""
        sockets: set[socket.socket] = set()

        async def send(request: Request, trace: Trace) -> None:
            await asyncio.get_running_loop().run_in_executor(pool, self._stream, request, trace, sockets)

        with ThreadPoolExecutor(_MAX_RUNNING) as pool:
            try:
                yield send
            finally:
                for running in list(sockets):
                    with suppress(OSError):
                        running.shutdown(socket.SHUT_RDWR)

    def _stream(self, request: Request, trace: Trace, sockets: set[socket.socket]) -> None:
        body = _body(request) | {"model": self.model} | self.extra_body
        path = "/chat/completions" if "messages" in body else "/completions"
        try:
            with self._exchange(
                path, {key: value for key, value in body.items() if value is not None}, sockets
            ) as reply:
                if reply.status != 200:
                    trace.error = f"HTTP {reply.status}: {reply.read(500).decode(errors='replace')}"
                else:
                    _read_events(reply, trace)
        except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
            trace.error = f"{type(error).__name__}: {error}"

    @contextmanager
    def _exchange(self, path: str, body: Any, sockets: set[socket.socket]) -> Iterator[HTTPResponse]:
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        with closing(kind(parts.hostname or "", parts.port, timeout=_SILENCE_SECONDS)) as connection:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, (parts.path.rstrip("/") or "/v1") + path, content, headers)
            sockets.add(opened := connection.sock)
            try:
                yield connection.getresponse()
            finally:
                sockets.discard(opened)


def _body(request: Request) -> dict[str, Any]:
    """Only what differs from the defaults, so that a server meets no extension that was not asked for."""
    config, prompt = request.config, request.prompt
    body = {_WIRE_NAMES.get(name, name): value for name, value in vars(config).items() if value != _DEFAULTS[name]}
    body |= {"do_sample": None, "max_new_tokens": None, "max_tokens": config.max_new_tokens}
    body["temperature"] = config.temperature if config.do_sample else 0
    if config.top_k <= 0:
        body["top_k"] = None
    if isinstance(prompt, str) and request.templated:
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        body |= {"messages": prompt, **request.arguments}
        if config.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": config.logprobs}
    else:
        body["prompt"] = prompt
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def _read_events(response: HTTPResponse, trace: Trace) -> None:
    finished = None
    for line in response:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        now, event = time.monotonic(), json.loads(line[5:])
        if event.get("error"):
            trace.error = json.dumps(event["error"])
            return
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if choice.get("text") or any(value for key, value in delta.items() if key != "role"):
                trace.pieces.append(now)
            if choice.get("finish_reason"):
                finished = now
        if usage := event.get("usage"):
            trace.prompt_tokens, trace.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if finished is None:
        trace.error = "the stream ended before the answer did"
    elif not trace.prompt_tokens:
        trace.error = "the server does not report usage in a stream, so its tokens cannot be counted"
    elif not trace.pieces or (trace.output_tokens > len(trace.pieces) and finished > trace.pieces[-1]):
        trace.pieces.append(finished)  # the last tokens had no text
