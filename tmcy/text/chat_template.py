"""Turns a conversation into the text that the model was trained to continue.

A checkpoint's template is a Jinja program. It runs in a sandbox, on plain data, with the filters
and functions that transformers gives it.
"""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tmcy.core import checks
from tmcy.core.files import read_json, read_settings, read_text
from tmcy.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_ROLES = ("system", "user", "assistant", "tool")

_MARKER_TEMPLATE = (
    "{% for message in messages %}"
    "{{ markers[message.role][0] ~ message.content ~ markers[message.role][1] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ markers.assistant[0] }}{% endif %}"
)


@dataclass
class ChatTemplateConfig:
    """Changes to the checkpoint's chat template, with LMDeploy's field names.

    Attributes:
        model_name: A label. There are no built-in templates for it to choose from, except that
            "base" means none at all.
        meta_instruction: The system message of a conversation that has none.
        system, eosys, user, eoh, tool, eotool, assistant, eoa: The text before and after each role's
            turn. Giving `user` and `assistant` replaces the checkpoint's template.
        separator: Follows `eoa`.
        capability: "completion" passes a string prompt on as it is.
        stop_words: Used by requests that give none.
        jinja: A whole template, to replace the checkpoint's.
    """

    model_name: str | None = None
    system: str | None = None
    meta_instruction: str | None = None
    eosys: str | None = None
    user: str | None = None
    eoh: str | None = None
    assistant: str | None = None
    eoa: str | None = None
    tool: str | None = None
    eotool: str | None = None
    separator: str | None = None
    capability: str | None = None
    stop_words: list[str] | None = None
    jinja: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "stop_words" and not isinstance(value, (str, type(None))):
                raise ValueError(f"{name} must be a string, not {checks.show(value)}")
        checks.choice("capability", self.capability, (None, "chat", "completion"))
        others = (self.system, self.eosys, self.user, self.eoh, self.assistant, self.eoa, self.tool, self.eotool)
        if self.markers is None and any((*others, self.separator)):
            raise ValueError("a chat template made of role markers needs both `user` and `assistant`")
        if self.markers is not None and self.jinja is not None:
            raise ValueError("give a chat template either as role markers or as `jinja`, not both")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> ChatTemplateConfig:
        def build(values: dict[str, Any]) -> ChatTemplateConfig:
            checks.known_keys("chat template setting", values, [field.name for field in fields(cls)])
            return cls(**values)

        return read_settings(path, build)

    @property
    def markers(self) -> dict[str, tuple[str, str]] | None:
        """The text before and after a turn, by role."""
        if self.user is None or self.assistant is None:
            return None
        return {
            "system": (self.system or "", self.eosys or ""),
            "user": (self.user, self.eoh or ""),
            "tool": (self.tool or "", self.eotool or ""),
            "assistant": (self.assistant, (self.eoa or "") + (self.separator or "")),
        }


class ChatTemplate:
    """The template of one checkpoint. Any thread may use it.

    Attributes:
        sources: Jinja text by name: "default", and in some checkpoints "tool_use".
        wraps_text: Whether a string prompt becomes a user's turn. It does not for a base model.
    """

    def __init__(self, tokenizer: Tokenizer, config: ChatTemplateConfig | None = None) -> None:
        self.config = config = config or ChatTemplateConfig()
        self._tokenizer = tokenizer
        self._variables: dict[str, Any] = dict(tokenizer.named_tokens)
        if config.jinja is not None:
            self.sources = {"default": config.jinja}
            _compile(config.jinja)
        elif config.markers is not None:
            self.sources = {"default": _MARKER_TEMPLATE}
            self._variables["markers"] = config.markers
        else:
            self.sources = _find_sources(tokenizer.directory, tokenizer.settings)
        self.wraps_text = bool(self.sources) and config.capability != "completion" and config.model_name != "base"

    def encode(self, messages: Sequence[Any], /, **variables: Any) -> list[int]:
        """The ids of `render`'s text. A Jinja template writes its own BOS, so the tokenizer adds none."""
        return self._tokenizer.encode(self.render(messages, **variables), "markers" in self._variables)

    def render(self, messages: Sequence[Any], /, **variables: Any) -> str:
        """The conversation's text, up to where the assistant's next turn starts.

        `variables` reach the template: `tools`, `enable_thinking`, `add_generation_prompt` and so on.
        """
        name = "tool_use" if variables.get("tools") and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError(
                "this model has no chat template, so it cannot take messages; "
                "send plain text, or supply a template (chat_template_config, --chat-template)"
            )
        turns = [_turn(message, index) for index, message in enumerate(_plain(list(messages)))]
        if not turns:
            raise ValueError("the conversation has no messages")
        if self.config.meta_instruction is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.config.meta_instruction})
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        template = _compile(self.sources[name])
        context = self._variables | defaults | _plain(variables) | {"messages": turns}
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and may raise anything on odd messages
            raise ValueError(f"the chat template refused the conversation: {error}") from None


def _find_sources(directory: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Template files come first, then tokenizer_config.json, then chat_template.json."""
    files = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    files["default"] = directory / "chat_template.jinja"
    if sources := {name: read_template(path) for name, path in files.items() if path.is_file()}:
        return sources
    entry = settings.get("chat_template")
    if entry is None and (directory / "chat_template.json").is_file():
        entry = read_json(directory / "chat_template.json").get("chat_template")
    if isinstance(entry, list):
        return {item["name"]: item["template"] for item in entry}
    return {"default": entry} if entry else {}


def read_template(path: str | os.PathLike[str]) -> str:
    """A file's Jinja text. Jinja drops one final newline, so the one that `read_text` drops is put back."""
    return read_text(path) + "\n"


def _plain(value: Any) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's objects."""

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


def _turn(message: Any, index: int) -> dict[str, Any]:
    """A message in OpenAI's form, as templates expect it: text for content, and tool arguments parsed."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {index} must be a dict with a 'role' and a 'content', not {checks.show(message)}")
    meant = unicodedata.normalize("NFKC", message["role"]).lower().strip(" .")
    if meant != message["role"] and meant in _ROLES:  # templates have roles of their own, and print any they are given
        raise ValueError(f"message {index} has the role {message['role']!r}; did you mean {meant!r}?")
    turn = {key: value for key, value in message.items() if value is not None}
    calls = turn.get("tool_calls")
    content = turn.get("content", "" if calls else None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"message {index} has content that is not text, and the model takes only text")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of message {index} must be text, not {checks.show(content)}")
    turn["content"] = content
    if not calls:
        turn.pop("tool_calls", None)  # templates test for the key, not for its value
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(function["arguments"] or "{}")
            except (ValueError, RecursionError):
                raise ValueError(f"the arguments of a tool call in message {index} are not JSON") from None
    return turn


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    from jinja2 import TemplateError, TemplateSyntaxError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """`{% generation %}` marks the assistant's text for training. Here it only shows its body."""

        tags = {"generation"}

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        layout = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own filter escapes HTML

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:
        return sandbox.from_string(source)
    except TemplateSyntaxError as error:
        raise ValueError(f"the chat template, line {error.lineno}: {error.message}") from None
