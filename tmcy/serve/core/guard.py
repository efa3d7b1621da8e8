"""Checks a request's API key, before anything else of it is read."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable, Sequence

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tmcy.serve.core.errors import ApiError


class Guard:
    """ASGI middleware. `refuse` makes the response to a request that has no valid key."""

    def __init__(
        self, app: ASGIApp, keys: Sequence[str], refuse: Callable[[Request, Exception], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and route_path(scope) != "/health" and not self._has_key(Headers(scope=scope)):
            message = "send a valid API key, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
            app = await self._refuse(Request(scope), ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(offer.encode("latin-1").strip(), key) for offer in offers for key in self._keys)


def route_path(scope: Scope) -> str:
    """The request's path within the application, which another may have mounted."""
    return scope["path"].removeprefix(scope.get("root_path", ""))
