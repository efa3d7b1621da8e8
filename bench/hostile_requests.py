"""The requests of `bench.hostile`. A case is a list of (path, body, seconds to wait before sending).

Where a case ends with an ordinary request, that one's time shows whether it had to wait for the others.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

Requests = list[tuple[str, bytes, float]]

_YES_OR_NO = {"type": "choice", "choice": ["yes", "no"]}
_PROSE = "the quick brown fox jumps over a lazy dog, 12345. " * 80_000  # 4 MB


def completion(**fields: Any) -> bytes:
    return json.dumps({"model": "bench", "prompt": "a", "max_tokens": 1} | fields, separators=(",", ":")).encode()


def _one(delay: float = 0, **fields: Any) -> Requests:
    return [("/v1/completions", completion(**fields), delay)]


def _post(path: str, **fields: Any) -> Requests:
    return [(path, json.dumps({"model": "bench"} | fields, separators=(",", ":")).encode(), 0)]


def _schema(schema: dict[str, Any]) -> Requests:
    return _one(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def _grammar(text: str, **fields: Any) -> Requests:
    return _one(response_format={"type": "grammar", "grammar": text}, **fields)


def _reference_chain(length: int) -> dict[str, Any]:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}


def _choices(count: int, stem: str) -> Requests:
    return _one(response_format={"type": "choice", "choice": [f"{stem} {i * 7919}" for i in range(count)]})


def _user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


_NO_EOS = {"logit_bias": {"2": -100}}

CASES: dict[str, Callable[[], Requests]] = {
    "warm-up": lambda: _one(response_format=_YES_OR_NO) + _post("/v1/messages", messages=_user("a"), max_tokens=1),
    # Grammars that overflow a stack.
    "reference-chain": lambda: _schema(_reference_chain(1500)),
    "long-reference-chain": lambda: _schema(_reference_chain(50_000)),
    "rule-chain": lambda: _grammar("start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(50_000)) + 'r50000: "a"'),
    "nested-regex": lambda: _one(response_format={"type": "regex", "regex": "(" * 100_000 + "a" + ")" * 100_000}),
    # Bodies that are slow to parse, to validate or to complain about.
    "one-bad-id": lambda: _one(prompt=[1] * 200_000 + [None]),
    "most-ids": lambda: _one(prompt=[1] * 4_000_000),
    "all-bad-ids": lambda: _one(prompt=[0.5] * 2_000_000),
    "empty-lists": lambda: _one(prompt=[[]] * 2_500_000),
    "unknown-fields": lambda: _one(**{f"field{i}": 0 for i in range(200_000)}),
    "bad-messages": lambda: _post("/v1/chat/completions", messages=[{"role": 1}] * 100_000),
    "many-messages": lambda: _post("/v1/responses", input=_user("a") * 50_000),
    # Prompts that cannot fit.
    "oversized-prompts": lambda: _one(prompt=_PROSE) * 8 + _one(delay=0.1),
    "oversized-chats": lambda: _post("/v1/messages", messages=_user(_PROSE), max_tokens=1) * 8 + _one(delay=0.1),
    "oversized-count": lambda: _post("/tokenize", prompt=_PROSE) * 2 + _one(delay=0.1),
    # Grammars that are slow to compile or to mask.
    "2100-choices": lambda: _choices(2100, "item"),
    "50000-choices": lambda: _choices(50_000, "entry") + _one(delay=0.1, response_format=_YES_OR_NO),
    "ambiguous-grammar": lambda: _grammar('start: e\ne: e "+" e | e e | /[a-z]/', max_tokens=200, **_NO_EOS),
}
