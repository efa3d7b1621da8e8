"""Errors in OpenAI's shape."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

encode_json = json.JSONEncoder(separators=(",", ":")).encode
"""ASCII only, so that neither a lone surrogate nor a Unicode line break can upset a client."""

_STATUS_OF_CODE = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "engine_unavailable": 503,
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def from_pipeline(cls, code: str, message: str) -> ApiError:
        return cls(_STATUS_OF_CODE.get(code, 500), message, code)

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(encode_json(self.body), self.status, headers, "application/json")
