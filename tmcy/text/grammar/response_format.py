"""Builds and checks the dicts that describe grammars. Nothing here compiles one."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Set
from typing import Any

from tmcy.core import checks

MAX_CHARACTERS = 4 * 2**20
"""The size of a `response_format`, written as JSON."""

_KINDS = ("text", "json_object", "json_schema", "regex_schema", "regex", "choice", "grammar")


def serialize(response_format: Mapping[str, Any]) -> str | None:
    """A `response_format` as JSON, or None for free text. One that is malformed or too large raises ValueError."""
    if response_format.get("type") == "composite":
        _check_composite(response_format.get("composite"))
    elif check(response_format) == "text":
        return None
    try:
        text = json.dumps(response_format, ensure_ascii=False, allow_nan=False, default=_as_dict)
        text.encode()
    except RecursionError:
        raise ValueError("response_format is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"response_format is not JSON: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"response_format has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return text


def check(response_format: Mapping[str, Any]) -> str:
    """The type of a `response_format` whose keys and values have the right shape."""
    kind = str(checks.choice("the type of response_format", response_format.get("type"), _KINDS))
    checks.known_keys("key in response_format", response_format, ("type", *_KINDS[2:]))
    for key in _KINDS[2:]:
        if key != kind and response_format.get(key) is not None:
            raise ValueError(f"response_format has type {kind!r}, so its {key!r} would have no effect")
    value = response_format.get(kind)
    if kind == "json_schema":
        if not isinstance(value, Mapping) or not isinstance(value.get("schema"), (str, Mapping)):
            raise ValueError("response_format['json_schema'] must be a dict that holds the schema under 'schema'")
    elif kind == "choice":
        if not isinstance(value, (list, tuple)) or set(map(type, value)) != {str}:
            raise ValueError(f"response_format['choice'] must be a list of strings, not {checks.show(value)}")
    elif kind in _KINDS[2:] and not isinstance(value, str):
        raise ValueError(f"response_format[{kind!r}] must be a string, not {checks.show(value)}")
    return kind


def composite(lark: str, parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The `response_format` of a Lark grammar in which `@name` stands for the grammar `parts[name]`.

    A part has these keys:
        response_format: Its grammar.
        owner: What an error in it is blamed on, such as "the tool 'search'".
        fallback: Optional, for a JSON schema. What cannot be enforced of the schema is then left out, and
            if the rest still does not compile, this schema takes its place.
    """
    return {"type": "composite", "composite": {"lark": lark, "parts": dict(parts)}}


def text_without(words: Iterable[str], added_ids: Iterable[int]) -> dict[str, str]:
    """The `response_format` of any text that contains none of `words`.

    Text in a grammar never matches the tokenizer's added tokens, so those to allow are given by id.
    """
    start = f"TEXT? ({token_set(ids)} TEXT?)*" if (ids := set(added_ids)) else "TEXT?"
    return {"type": "grammar", "grammar": f"start: {start}\nTEXT: /(?s:.+)/ & ~/(?s:.*){any_of(words)}(?s:.*)/"}


def token_set(ids: Set[int]) -> str:
    """Lark for any one of these tokens."""
    firsts, lasts = sorted(i for i in ids if i - 1 not in ids), sorted(i for i in ids if i + 1 not in ids)
    return "<[" + ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)) + "]>"


def any_of(words: Iterable[str]) -> str:
    """A regular expression, fit to stand in Lark, that matches each of `words`."""
    return "(" + "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in word) for word in words) + ")"


def _check_composite(value: Any) -> None:
    match value:
        case {"lark": str(), "parts": {**parts}}:
            for part in parts.values():
                match part:
                    case {"response_format": Mapping() as inner, "owner": str()} if check(inner) != "text":
                        continue
                raise ValueError(f"{checks.show(part)} is no part of a composite response_format")
        case _:
            raise ValueError("a composite response_format needs 'lark' and 'parts'")


def _as_dict(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
