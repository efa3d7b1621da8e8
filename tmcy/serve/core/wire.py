"""JSON and server-sent events, as they are written to a client."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

Json = dict[str, Any]

encode_json = json.JSONEncoder(separators=(",", ":")).encode
"""ASCII only, so that neither a lone surrogate nor a Unicode line break can upset a client."""

DONE = "data: [DONE]\n\n"

LEAST_LOGPROB = -9999.0
"""JSON has no -inf. This is what OpenAI sends."""


def encode_with_list(head: Json, key: str, entries: Iterable[Json]) -> str:
    """`head` with a long list added. Encoding keeps the GIL, so the entries are encoded one at a time."""
    return f'{encode_json(head)[:-1]},"{key}":[{",".join(encode_json(entry) for entry in entries)}]}}'


def data_event(data: Json) -> str:
    return f"data: {encode_json(data)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    """An event that gives its type both as its name and in its data."""
    return f"event: {kind}\ndata: {encode_json({'type': kind, **fields})}\n\n"


def ranked(logprobs: Mapping[int, float]) -> list[tuple[int, float]]:
    """(id, logprob), the likeliest first."""
    entries = ((token, max(value, LEAST_LOGPROB)) for token, value in logprobs.items())
    return sorted(entries, key=lambda entry: -entry[1])
