"""The forms in which callers give prompts."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from tmcy.core import checks


def as_lists(prompts: Any) -> Any:
    """Lists in place of an array, a tensor or transformers' `BatchEncoding`. Anything else is returned as it is."""
    if _is_encoding(prompts):
        ids, mask = as_lists(prompts["input_ids"]), as_lists(prompts.get("attention_mask"))
        return ids if mask is None else _unpadded(ids, mask)
    return prompts.tolist() if getattr(prompts, "ndim", 0) and hasattr(prompts, "tolist") else prompts


def is_one_prompt(prompts: object) -> bool:
    """Whether this result of `as_lists` is a text, a conversation or a list of ids, rather than several prompts."""
    if isinstance(prompts, (str, bytes, Mapping)):
        return True
    if isinstance(prompts, (list, tuple)) and prompts:
        return isinstance(prompts[0], numbers.Integral) or _is_message(prompts[0])
    return False


def one_prompt(prompt: Any) -> str | list[Any]:
    """A text, a list of messages or a list of ints. Raises ValueError for anything else."""
    listed = as_lists(prompt)
    if listed is not prompt and len(listed) == 1 and isinstance(listed[0], list):
        listed = listed[0]  # tokenizers return even one text's tensor as a batch
    if isinstance(listed, str):
        return listed
    if isinstance(listed, Mapping):
        return [listed]
    if not isinstance(listed, (list, tuple)):
        raise ValueError(f"a prompt is a string, a list of messages or a list of token ids, not {checks.show(prompt)}")
    if listed and _is_message(listed[0]) or set(map(type, listed)) <= {int}:
        return list(listed)
    for place, token in enumerate(listed):
        if isinstance(token, bool) or not isinstance(token, numbers.Integral):
            raise ValueError(
                f"a prompt is a string, a list of messages or a list of token ids; item {place} is {checks.show(token)}"
            )
    return list(map(int, listed))


def _is_encoding(value: object) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value and "role" not in value


def _is_message(value: object) -> bool:
    return hasattr(value, "model_dump") or isinstance(value, Mapping) and not _is_encoding(value)


def _unpadded(ids: Any, mask: Any) -> list[Any]:
    pairs = zip(ids, mask, strict=True)
    return [_unpadded(each, kept) if isinstance(each, list) else each for each, kept in pairs if kept != 0]
