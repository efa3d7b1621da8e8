"""Checks the keyword arguments that a call passes on to the chat template, so that none is dropped unnoticed."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tmcy.core import checks
from tmcy.core.generation_config import FIELD_NAMES
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.messages import plain
from tmcy.text.parsing import ChatFormat, ToolUse

logger = logging.getLogger(__name__)

_READ_BY_TRANSFORMERS = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")

_MISPLACED = {
    **dict.fromkeys(
        (*FIELD_NAMES, "max_tokens", "min_tokens", "seed", "stop"),
        "belongs in a GenerationConfig, passed as gen_config",
    ),
    **dict.fromkeys(("generation_config", "sampling_params", "config"), "is called gen_config here"),
    **dict.fromkeys(
        ("input_embeddings", "input_embedding_ranges", "inputs_embeds", "stream_output", "callback"),
        "is not an argument of the pipeline; see pipe.engine.create_request().forward",
    ),
    **dict.fromkeys(("input_ids", "attention_mask"), "is not an argument; pass the ids or the encoding as the prompt"),
    **dict.fromkeys(
        ("session", "sessions", "stream", "stream_response", "use_tqdm", "do_preprocess"),
        "is not an argument of this call",
    ),
}


def check_keywords(given: Mapping[str, Any]) -> None:
    """Raises TypeError for a name that is known to belong elsewhere."""
    for name in sorted(given.keys() & _MISPLACED.keys()):
        raise TypeError(f"{name} {_MISPLACED[name]}")


def split_arguments(
    given: Mapping[str, Any], template: ChatTemplate, chat_format: ChatFormat
) -> tuple[dict[str, Any], ToolUse | None]:
    """The template's variables, with `chat_template_kwargs` merged in, and how tools may be used.

    A variable that the template does not read gets only a warning: programs pass `enable_thinking` to every model.
    """
    variables = {name: value for name, value in given.items() if name != "adapter_name"}
    variables = {**(variables.pop("chat_template_kwargs", None) or {}), **variables}
    choice, parallel = variables.pop("tool_choice", None), variables.pop("parallel_tool_calls", None)
    tools = variables.get("tools")
    if not isinstance(tools, (list, tuple, type(None))):
        raise ValueError(f"tools must be a list, not {checks.show(tools)}")
    # Unless a choice is given, the tools of a model with no known format of calls are only rendered.
    use = ToolUse(plain(tools), choice, parallel) if choice or (tools and chat_format.tool_call_parser) else None
    for name, value in variables.items():
        if value is not None and name not in _READ_BY_TRANSFORMERS and not (name == "tools" and use):
            _warn_if_unread(name, *template.sources.values())
    return variables, use


@lru_cache(maxsize=256)  # so that it warns once
def _warn_if_unread(name: str, *sources: str) -> None:
    """A template in Python has an empty source, and may read anything."""
    if all(sources) and not any(re.search(rf"\b{re.escape(name)}\b", source) for source in sources):
        logger.warning("%s has no effect: the model's chat template does not read it", name)
