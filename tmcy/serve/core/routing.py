"""Routes whose request is JSON. The event loop only gathers the bytes, and a worker thread does the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, get_type_hints

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.parsing import LARGE_BODY, parse
from tmcy.serve.core.schema import Body
from tmcy.serve.core.wire import Json, encode_json
from tmcy.text.tokenizer import PromptTooLong

Endpoint = Callable[[Any], Response | Json]
E = TypeVar("E", bound=Endpoint)

HELD_BODIES = 32
"""The large bodies that are arriving or waiting may together be this many times the limit on one."""


class JsonRoutes:
    """Adds POST routes to an application.

    Large requests take turns on one thread. So they hold up no small request, and only one of them at
    a time is in memory in its parsed form, which can be ten times its size.
    """

    def __init__(self, app: FastAPI, max_body_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_body_bytes
        self._held_bytes = 0
        self._small = ThreadPoolExecutor(16, "serve-small")
        self._large = ThreadPoolExecutor(1, "serve-large")

    def post(self, path: str) -> Callable[[E], E]:
        """Decorates a function of one argument, `request`, whose annotation is a `Body`.

        It may block. It returns a response or JSON, and a ValueError from it is a 400.
        """

        def add(endpoint: E) -> E:
            handler = partial(self._handle, endpoint, get_type_hints(endpoint)["request"])

            class Route(APIRoute):  # FastAPI describes the endpoint in /openapi.json, but does not call it
                def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
                    return handler

            router = self._app.router
            router.add_api_route(path, endpoint, methods=["POST"], response_model=None, route_class_override=Route)
            return endpoint

        return add

    async def _handle(self, endpoint: Endpoint, kind: type[Body], request: Request) -> Response:
        if media_type(request) != "application/json":
            raise ApiError(415, "send the request as JSON, with `Content-Type: application/json`")
        check_size(int(request.headers.get("content-length", 0)), self._max_bytes)
        content = bytearray()
        with self._holding() as hold:
            async for chunk in request.stream():
                content += chunk
                check_size(len(content), self._max_bytes)
                hold(len(content))
            threads = self._small if len(content) < LARGE_BODY else self._large
            outcome = await asyncio.get_running_loop().run_in_executor(threads, _answer, endpoint, kind, content)
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    @contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that is told how many bytes one request now holds."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size >= LARGE_BODY:
                self._held_bytes, held = self._held_bytes + size - held, size
                if self._held_bytes > HELD_BODIES * self._max_bytes:
                    raise ApiError(429, "too many large requests are being read; try again shortly", "queue_full")

        try:
            yield hold
        finally:
            self._held_bytes -= held


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the request is larger than the limit of {limit} bytes", "request_too_large")


def _answer(endpoint: Endpoint, kind: type[Body], content: bytearray) -> Response | ApiError:
    """A refusal is returned bare, because its traceback would keep the parsed request until the next collection."""
    try:
        result = endpoint(parse(bytes(content), kind))
    except ApiError as error:
        return ApiError(error.status, error.message, error.code, error.param)
    except ValueError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_request"
        return ApiError.from_pipeline(code, str(error))
    finally:
        content.clear()
    return result if isinstance(result, Response) else Response(encode_json(result), media_type="application/json")
