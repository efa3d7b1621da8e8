"""Refuses a request before it is parsed: for its key, its size, its encoding or its depth."""

from __future__ import annotations

import hmac

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tmcy.serve.errors import ApiError
from tmcy.serve.settings import MAX_NESTING, ServerSettings

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Guard:
    """ASGI middleware. It reads the body itself, and hands it on if it passes."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = [key.encode() for key in settings.api_keys]
        self._max_bytes = settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if self._keys and scope["path"] != "/health":
                self._check_key(headers)
            body = await self._read_body(headers, receive)
            if body:
                _check_json(headers, body)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        if body is None:
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, offered = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer" or not any(hmac.compare_digest(offered.strip(), key) for key in self._keys):
            raise ApiError(401, "send a valid API key, as `Authorization: Bearer KEY`", "invalid_api_key")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has gone."""
        body, more = bytearray(), True
        declared = int(headers.get("content-length", 0))
        while max(declared, len(body)) <= self._max_bytes:
            if not more:
                return bytes(body)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"the request is larger than the limit of {self._max_bytes} bytes", "request_too_large")


def _check_json(headers: Headers, body: bytes) -> None:
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the request as JSON, with `Content-Type: application/json`")
    try:
        is_utf8 = "\0" not in body.decode()  # UTF-16 may pass for UTF-8 with zeros in it
    except UnicodeDecodeError:
        is_utf8 = False
    if not is_utf8:
        raise ApiError(400, "the request is not UTF-8 text")
    if (depth := nesting(body)) > MAX_NESTING:
        raise ApiError(400, f"the request is nested {depth} levels deep, and the limit is {MAX_NESTING}")


def nesting(text: bytes) -> int:
    """The depth of JSON text, found in linear time and without recursion."""
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = np.frombuffer(outside_strings.translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
