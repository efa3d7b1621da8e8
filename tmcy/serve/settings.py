"""The server's settings and its fixed limits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tmcy.backend.layouts import MAX_LOGPROBS
from tmcy.core import checks
from tmcy.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS

MAX_NESTING = 64
"""How deep the brackets of a request may go."""

MAX_VALUES = 2**18
"""How many JSON keys and values a request may hold, besides the token ids of its prompts."""

MAX_COUNTED_TOKENS = 2**18
"""How many tokens the routes that only tokenise will make for one request, or twice the context if that is more."""

MAX_STOPS = 32
MAX_STOP_LENGTH = 256

STATUS_LOGGER = "tmcy.serve.status"
"""It gets the start-up summary and the periodic line, at INFO."""


@dataclass(frozen=True)
class ServerSettings:
    """What an operator chooses.

    Attributes:
        model_name: What requests must give as `model`.
        api_keys: If there are any, every route but /health wants one.
        allow_sleep: Allow /sleep at level 1, and /wakeup.
        max_choices: The largest `n`.
        max_queue: The most answers, running or waiting, before requests are refused with 429.
        max_concurrent_requests: The most requests given to the engine at once. The others wait.
        tool_call_parser: None chooses by the chat template.
        model_defaults: Take the sampling defaults from the checkpoint's generation_config.json.
        drain_seconds: How long running requests may go on after SIGTERM.
        reasoning_parser: A name, or "auto". With None, Chat Completions keeps reasoning in `content`.
        model_aliases: Other names that requests may give as `model`.
        max_logprobs: The most alternatives that a request may ask for beside each token.
        allow_abort_all: Let /abort_request abort everybody's requests.
        allow_training: Allow both levels of sleep, `abort_all`, resetting the prefix cache, and new weights.
        weights_dir: The only directory in which a request may name weights or an adapter.
        log_interval: Seconds between two lines of throughput and queue. 0 means none.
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
    reasoning_parser: str | None = None
    model_aliases: Sequence[str] = ()
    max_logprobs: int = 20
    allow_abort_all: bool = False
    allow_training: bool = False
    weights_dir: str | os.PathLike[str] | None = None
    log_interval: float = 10

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str) or not all(self.api_keys):
            raise ValueError("api_keys must be a list of keys, none of them empty")
        for name in ("max_body_bytes", "max_choices", "max_queue", "drain_seconds"):
            checks.integer(name, getattr(self, name), 1)
        if self.max_concurrent_requests is not None:
            checks.integer("max_concurrent_requests", self.max_concurrent_requests, 1)
        checks.choice("tool_call_parser", self.tool_call_parser, (None, *TOOL_CALL_PARSERS))
        checks.choice("reasoning_parser", self.reasoning_parser, (None, *REASONING_PARSERS))
        checks.integer("max_logprobs", self.max_logprobs, 0, MAX_LOGPROBS)
        checks.number("log_interval", self.log_interval, 0, 1e6)
        if isinstance(self.model_aliases, str):
            raise ValueError("model_aliases must be a list of names")
        if self.weights_dir is not None and not self.allow_training:
            raise ValueError("weights_dir (--weights-dir) needs allow_training (--enable-training)")
        if self.weights_dir is not None and not os.path.isdir(self.weights_dir):
            raise ValueError(f"weights_dir must be a directory, and {self.weights_dir} is not one")
