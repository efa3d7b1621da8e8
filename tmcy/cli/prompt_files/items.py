"""From one record of a prompt file, whatever its format, to a prompt with its settings."""

from __future__ import annotations

import difflib
import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tmcy.cli.options import overridden
from tmcy.core import checks
from tmcy.core.generation_config import FIELD_NAMES, GenerationConfig

_OTHER_SPELLINGS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    "min_tokens": "min_new_tokens",
    "seed": "random_seed",
    "stop": "stop_words",
}

PROMPT_KEYS = ("prompt", "messages")
# Answers are written in order, so a priority would do nothing, and tables often have such a column of their own.
SETTING_KEYS = (*(name for name in FIELD_NAMES if name != "priority"), "top_logprobs")
ARGUMENT_KEYS = (
    *("chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "reasoning_effort"),
    *("continue_final_message", "add_generation_prompt", "adapter_name"),
)

_NO_SETTINGS = GenerationConfig()
_ENDPOINTS = {"/chat/completions": "messages", "/completions": "prompt"}
_WITHOUT_EFFECT = (  # the fields of OpenAI's requests that never change an answer here
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "priority"),
)


@dataclass(frozen=True)
class Item:
    """One prompt.

    Attributes:
        index: Counts prompts from 0.
        place: Where it is in the file, such as "line 3".
        arguments: The keyword arguments of its call: tools, the adapter, and variables for the chat template.
        extras: The record's other keys, which come back with the answer.
        raw: The record asks for no chat template.
    """

    index: int
    place: str
    prompt: Any
    config: GenerationConfig
    id: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    raw: bool = False


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """The one spelling of a key or a column's title: "Max Tokens" is "max_new_tokens"."""
    key = re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().lower())
    return _OTHER_SPELLINGS.get(key, key)


def setting_keys(config: GenerationConfig | None) -> tuple[str, ...]:
    """The keys that say how to serve a record, in a file that is read with this config."""
    return ("adapter_name",) if config is None else (*SETTING_KEYS, *ARGUMENT_KEYS)


def item_of(index: int, place: str, record: Any, config: GenerationConfig | None, column: str | None) -> Item:
    """See `read_items`."""
    settings, config = setting_keys(config), config or _NO_SETTINGS
    if isinstance(record, str):
        return Item(index, place, record, config)
    if not isinstance(record, dict):
        raise ValueError(f"each line must hold one object with a 'prompt' or 'messages', not {checks.show(record)}")
    raw = False
    if "custom_id" in record and isinstance(record.get("body"), dict):
        record = _from_batch_request(record)
        raw = "prompt" in record
    prompt_keys = PROMPT_KEYS if column is None else (key_of(column),)
    given, extras = _sort_keys(record, (*prompt_keys, "id", *settings))
    prompts = [given.pop(key) for key in prompt_keys if key in given]
    if len(prompts) > 1:
        raise ValueError("give either 'prompt' or 'messages', not both")
    if not prompts:
        for name in extras:
            for meant in difflib.get_close_matches(key_of(name), prompt_keys, n=1, cutoff=0.85):
                raise ValueError(f"unknown key {name!r}; did you mean {meant!r}?")
        wanted = "either 'prompt' or 'messages', or name another key with --column" if column is None else repr(column)
        raise ValueError(f"the prompt is empty or missing: give {wanted}")
    if not isinstance(prompts[0], (str, list)):
        raise ValueError(f"a prompt is a string or a list, not {checks.show(prompts[0])}")
    return Item(index, place, prompts[0], _config(given, config), given.get("id"), _arguments(given), extras, raw)


def _sort_keys(record: dict[str, Any], known: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known keys that are not null, in their one spelling, and the others as they are."""
    given: dict[str, Any] = {}
    extras = {}
    for name, value in record.items():
        if (key := key_of(name)) not in known:
            if (meant := _misspelt_setting(key)) and key_of(meant) in known:
                raise ValueError(f"unknown key {name!r}; did you mean {meant!r}? If not, give it another name")
            extras[name] = value
        elif value is not None:
            if key in given and given[key] != value:
                raise ValueError(f"{key} is given twice, once as {name!r}")
            given[key] = value
    return given, extras


@lru_cache(maxsize=1024)
def _misspelt_setting(key: str) -> str | None:
    """Such a key would pass for an extra column, and its setting would be lost."""
    long_names = [name for name in (*SETTING_KEYS, *ARGUMENT_KEYS, *_OTHER_SPELLINGS) if len(name) >= 8]
    return next(iter(difflib.get_close_matches(key, long_names, n=1, cutoff=0.9)), None)


def _config(given: dict[str, Any], config: GenerationConfig) -> GenerationConfig:
    changes = {key: given[key] for key in SETTING_KEYS if key in given}
    top = changes.pop("top_logprobs", None)
    if isinstance(changes.get("logprobs"), bool):  # OpenAI's spelling
        changes["logprobs"] = (top or 0) if changes["logprobs"] else None
    elif top is not None:
        raise ValueError("top_logprobs needs logprobs to be true")
    return overridden(config, changes) if changes else config


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    arguments = {key: given[key] for key in ARGUMENT_KEYS if key in given}
    for key, kind, called in (("chat_template_kwargs", dict, "an object"), ("tools", list, "a list")):
        if not isinstance(arguments.get(key, kind()), kind):
            raise ValueError(f"{key} must be {called} in JSON, not {checks.show(arguments[key])}")
    for key in ("enable_thinking", "continue_final_message", "add_generation_prompt", "parallel_tool_calls"):
        if key in arguments:
            arguments[key] = checks.flag(key, arguments[key])
    return arguments


def _from_batch_request(request: dict[str, Any]) -> dict[str, Any]:
    """A line of an OpenAI batch file, as a record."""
    url, body = str(request.get("url", "/v1/chat/completions")), request["body"]
    prompt_key = _ENDPOINTS.get(url.removeprefix("/v1"))
    if prompt_key is None:
        raise ValueError(f"the url must be /v1/chat/completions or /v1/completions, not {url!r}")
    if body.get(prompt_key) is None:
        raise ValueError(f"the body of a request to {url} must have {prompt_key!r}")
    body = {key: value for key, value in body.items() if value is not None and key not in _WITHOUT_EFFECT}
    checks.known_keys("field in the body", body, (prompt_key, *SETTING_KEYS, *ARGUMENT_KEYS, *_OTHER_SPELLINGS))
    if isinstance(body.get("messages"), list):
        body["messages"] = [
            each | {"role": "system"} if isinstance(each, dict) and each.get("role") == "developer" else each
            for each in body["messages"]
        ]
    extras = {key: value for key, value in request.items() if key not in ("method", "url", "body")}
    return {"id": request["custom_id"]} | extras | body
