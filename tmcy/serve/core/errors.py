"""The error that every refusal is raised as."""

from __future__ import annotations

import re

from tmcy.serve.core.wire import Json

MAX_MESSAGE_LENGTH = 1000

_STATUS_OF_CODE = {"invalid_request": 400, "context_length_exceeded": 400, "engine_unavailable": 503}
# The engine reports these as failures, because they show only in mid-answer. But the request is at fault.
_DEAD_ENDS = ("the grammar of response_format failed", "every token is forbidden")
_QUOTATION = re.compile(r"""(?<!\w)['"`\[{(]|:""")


class ApiError(Exception):
    """A refusal, in no protocol's shape yet.

    Attributes:
        param: The place in the request that is at fault, such as "messages.0.role".
        reason: As much of the message as is sure to hold none of the prompt. It goes to the log.
    """

    def __init__(self, status: int, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        self.message = self.reason = message[:MAX_MESSAGE_LENGTH]
        super().__init__(self.message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def from_pipeline(cls, code: str, message: str) -> ApiError:
        """The layers below may quote the request, always after a colon, a bracket or a quotation mark."""
        if message.startswith(_DEAD_ENDS):
            code = "invalid_request"
        error = cls(_STATUS_OF_CODE.get(code, 500), message, code)
        if error.status == 400 and (quotation := _QUOTATION.search(error.message)):
            error.reason = error.message[: quotation.start()].rstrip() + " ..."
        return error

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def error_body(error: ApiError) -> Json:
    """OpenAI's shape, which every protocol but Anthropic's uses."""
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status, "invalid_request_error")
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
