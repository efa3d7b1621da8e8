"""Checks a conversation in OpenAI's form, and gives it the form that chat templates expect."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tmcy.core import checks

Turn = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")


def plain(value: Any) -> Any:
    """A copy made of JSON's types alone. transformers would render any other object as the name of its type."""

    def fields_of(item: Any) -> Any:
        if hasattr(item, "model_dump"):  # such as a message from the openai client
            return item.model_dump(exclude_none=True)
        if isinstance(item, Mapping):
            return dict(item)
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.loads(json.dumps(value, default=fields_of))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a conversation must be made of JSON's types: {error}") from None


def turns_of(messages: Sequence[Any]) -> list[Turn]:
    """A checked copy, with text for content and no nulls."""
    if not messages:
        raise ValueError("the conversation has no messages")
    return [_turn(message, index) for index, message in enumerate(plain(list(messages)))]


def argument_forms(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The conversation with past calls' arguments in each form that a template may need, the usual one first.

    Most templates want objects. Some want the JSON text. Where arguments are no object, as when an
    answer was cut off, a template that walks through them can only be given an empty one.
    """
    if not any("tool_calls" in turn for turn in turns):
        yield turns
        return
    yield _with_arguments(turns, _parsed)
    yield _with_arguments(turns, lambda given: given if isinstance(given, str) else _json_text(given))
    yield _with_arguments(turns, lambda given: parsed if isinstance(parsed := _parsed(given), dict) else {})


def _turn(message: Any, index: int) -> Turn:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {index} must be a dict with a 'role' and a 'content', not {checks.show(message)}")
    role = message["role"]
    meant = unicodedata.normalize("NFKC", role).lower().strip(" .")
    if meant != role and meant in _ROLES:  # templates have roles of their own, and print any they are given
        raise ValueError(f"message {index} has the role {role!r}; did you mean {meant!r}?")
    turn = {key: value for key, value in message.items() if value is not None}
    if not turn.get("tool_calls"):
        turn.pop("tool_calls", None)  # templates test for the key, not for its value
    content = turn.get("content", "" if role in ("assistant", "tool") or "tool_calls" in turn else None)
    if isinstance(content, list):
        texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
        elif role != "tool" or any(isinstance(part, dict) and part.get("type") in _MEDIA for part in content):
            raise ValueError(f"message {index} has content that is not text, and the model takes only text")
    if not isinstance(content, str) and role != "tool":  # a tool's result may be any JSON
        raise ValueError(f"the content of message {index} must be text, not {checks.show(content)}")
    return turn | {"content": content}


def _with_arguments(turns: list[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    def converted(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            return call
        return call | {"function": function | {"arguments": convert(function.get("arguments"))}}

    def with_calls(turn: Turn) -> Turn:
        calls = turn.get("tool_calls")
        return turn | {"tool_calls": list(map(converted, calls))} if isinstance(calls, list) else turn

    return list(map(with_calls, turns))


def _json_text(arguments: Any) -> str:
    return json.dumps(_parsed(arguments), ensure_ascii=False)


def _parsed(arguments: Any) -> Any:
    """Text that is not JSON stays as it is."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return json.loads(arguments or "{}", strict=False)
    except (ValueError, RecursionError):
        return arguments
