"""The server's settings and its fixed limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tmcy.core import checks
from tmcy.text.tool_calls import PARSERS

MAX_NESTING = 64
"""How deep the brackets of a request may go."""

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class ServerSettings:
    """What an operator chooses.

    Attributes:
        model_name: What requests must give as `model`.
        api_keys: If there are any, every route but /health wants one as a bearer token.
        max_choices: The largest `n`.
        max_queue: The most answers, running or waiting, before requests are refused with 429.
        max_concurrent_requests: The most requests given to the engine at once. The others wait.
        tool_call_parser: None chooses by the chat template.
        model_defaults: Take the sampling defaults from the checkpoint's generation_config.json.
        drain_seconds: How long running requests may go on after SIGTERM.
    """

    model_name: str
    api_keys: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    allow_sleep: bool = False
    max_body_bytes: int = 8 * 2**20
    max_choices: int = 128
    max_queue: int = 4096
    max_concurrent_requests: int | None = None
    tool_call_parser: str | None = None
    model_defaults: bool = True
    drain_seconds: int = 60

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str) or not all(self.api_keys):
            raise ValueError("api_keys must be a list of keys, none of them empty")
        for name in ("max_body_bytes", "max_choices", "max_queue", "drain_seconds"):
            checks.integer(name, getattr(self, name), 1)
        if self.max_concurrent_requests is not None:
            checks.integer("max_concurrent_requests", self.max_concurrent_requests, 1)
        checks.choice("tool_call_parser", self.tool_call_parser, (None, *PARSERS))
