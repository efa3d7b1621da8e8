"""Turns a conversation into the text that the model was trained to continue. transformers runs the template."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tmcy.core import checks
from tmcy.core.files import parse_json, read_settings
from tmcy.text.messages import Turn, argument_forms, plain, turns_of
from tmcy.text.python_templates import MODELS, BaseChatTemplate
from tmcy.text.tokenizer import PromptTooLong, Tokenizer

_MARKER_TEMPLATE = (
    "{% for message in messages %}"
    "{{ markers[message.role][0] ~ message.content ~ markers[message.role][1] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ markers.assistant[0] }}{% endif %}"
)

# `apply_chat_template` takes these for itself. A request must not replace the template, or cut the prompt.
_RESERVED = {
    *("conversation", "conversations", "messages", "chat_template", "tokenize", "tokenizer_kwargs", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


@dataclass
class ChatTemplateConfig:
    """Changes to the checkpoint's chat template, with LMDeploy's field names.

    Attributes:
        model_name: Chooses a class that is registered in `tmcy.model.MODELS`. "base" means no template
            at all, and any other name is only a label.
        meta_instruction: The system message of a conversation that has none.
        system, eosys, user, eoh, tool, eotool, assistant, eoa: The text before and after each role's
            turn. Giving `user` and `assistant` replaces the checkpoint's template.
        separator: Follows `eoa`.
        capability: "completion" and "python" pass a string prompt on as it is. "infilling" asks Code Llama
            for the text that belongs where the prompt says <FILL>.
        stop_words: Used by requests that give none.
        jinja: A whole template, to replace the checkpoint's.
        sanitize_control_tokens: Text in a message stays text, even if it spells a token such as
            `<|im_start|>`. Without this, a message can forge a turn.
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
    sanitize_control_tokens: bool = False

    def __post_init__(self) -> None:
        self.sanitize_control_tokens = checks.flag("sanitize_control_tokens", self.sanitize_control_tokens)
        for name, value in vars(self).items():
            if name not in ("stop_words", "sanitize_control_tokens") and not isinstance(value, (str, type(None))):
                raise ValueError(f"{name} must be a string, not {checks.show(value)}")
        checks.choice("capability", self.capability, (None, "chat", "completion", "python", "infilling"))
        others = (self.system, self.eosys, self.user, self.eoh, self.assistant, self.eoa, self.tool, self.eotool)
        if self.markers is None and any((*others, self.separator)) and MODELS.get(self.model_name) is None:
            raise ValueError("a chat template made of role markers needs both `user` and `assistant`")
        if self.markers is not None and self.jinja is not None:
            raise ValueError("give a chat template either as role markers or as `jinja`, not both")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> ChatTemplateConfig:
        """From a file, or from the JSON text itself."""

        def build(values: dict[str, Any]) -> ChatTemplateConfig:
            checks.known_keys("chat template setting", values, [field.name for field in fields(cls)])
            return cls(**values)

        if isinstance(path, str) and path.lstrip().startswith("{"):
            return build(parse_json(path, "the chat template's settings"))
        return read_settings(path, build)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        text = json.dumps(vars(self), ensure_ascii=False, indent=4)
        if path is not None:
            Path(path).write_text(text, "utf-8")
        return text

    def python_template(self) -> BaseChatTemplate | None:
        """An instance of the class that `model_name` chooses, with the fields that are given here."""
        if (registered := MODELS.get(self.model_name)) is None:
            return None
        if self.jinja is not None:
            raise ValueError(f"{self.model_name!r} names a template in Python, so `jinja` cannot be given too")
        given = {name: value for name, value in vars(self).items() if value is not None}
        return registered(**{name: given[name] for name in given.keys() - {"model_name", "sanitize_control_tokens"}})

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

    Its `variables` are those of transformers' `apply_chat_template`: `tools`, `continue_final_message`,
    `add_generation_prompt` (on by default), and whatever the template reads, such as `enable_thinking`.

    Attributes:
        sources: Jinja text by name: "default", and in some checkpoints "tool_use".
        wraps_text: Whether a string prompt becomes a user's turn. It does not for a base model.
    """

    def __init__(self, tokenizer: Tokenizer, config: ChatTemplateConfig | None = None) -> None:
        self.config = config = config or ChatTemplateConfig()
        self._tokenizer = tokenizer
        source = tokenizer.pretrained.chat_template
        self._in_python = config.python_template()
        if self._in_python is not None:
            source = {"default": ""}
            self.config = config = replace(config, stop_words=self._in_python.stop_words)
            self._sanitizes({})
        elif config.jinja is not None:
            source = config.jinja
            self._check_syntax(source)
        elif config.markers is not None:
            source = f"{{% set markers = {json.dumps(config.markers, ensure_ascii=False)} %}}{_MARKER_TEMPLATE}"
        self.sources: dict[str, str] = source if isinstance(source, dict) else {"default": source} if source else {}
        self.wraps_text = bool(self.sources) and config.capability in (None, "chat") and config.model_name != "base"
        if config.capability == "infilling" and config.stop_words is None:
            ends = [text for text in tokenizer.added_ids if text.endswith("<EOT>")]
            self.config = replace(config, stop_words=ends or ["<EOT>"])

    def wrap(self, text: str) -> str | list[Turn]:
        """What a string prompt stands for: a conversation of one turn, or text to continue."""
        if self.config.capability != "infilling":
            return [{"role": "user", "content": text}] if self.wraps_text else text
        if text.count("<FILL>") != 1:
            raise ValueError(f"a prompt for infilling needs one <FILL>, and this has {text.count('<FILL>')}")
        return f"<PRE> {text.replace('<FILL>', ' <SUF>')} <MID>"

    def render(self, messages: Sequence[Any], /, **variables: Any) -> str:
        """The conversation's text, up to where the answer starts."""
        return self._render(messages, self._arguments(variables))[0]

    def encode(self, messages: Sequence[Any], /, **variables: Any) -> list[int]:
        """The ids of `render`'s text."""
        return self.prompt_ids(messages, variables)

    def prompt_ids(
        self,
        messages: Sequence[Any],
        variables: Mapping[str, Any],
        add_special_tokens: bool | None = None,
        session_len: int | None = None,
    ) -> list[int]:
        """`encode`, but a conversation far longer than `session_len` raises PromptTooLong.

        A Jinja template writes its own BOS, so by default the tokenizer adds one only to the other kinds.
        """
        check_turn_count(messages, session_len)
        tokenizer, arguments = self._tokenizer, self._arguments(variables)
        text, turns = self._render(messages, arguments)
        if session_len is not None:
            tokenizer.check_fits(text, session_len)
        is_jinja = self.config.markers is None and self._in_python is None
        special = not is_jinja if add_special_tokens is None else add_special_tokens
        if not self._sanitizes(variables):
            return tokenizer.encode(text, special)
        ids = self._apply(turns, arguments, tokenize=True, sanitize_control_tokens=True)
        bos = [token for token in tokenizer.encode("", special)[:1] if token == tokenizer.bos_token_id]
        return ids if ids[: len(bos)] == bos else bos + ids

    def _sanitizes(self, variables: Mapping[str, Any]) -> bool:
        """A request can turn it on, and never off."""
        asked = checks.flag("sanitize_control_tokens", variables.get("sanitize_control_tokens") or False)
        wanted = asked or self.config.sanitize_control_tokens
        if self._in_python is None:
            return wanted or self._tokenizer.pretrained.sanitize_control_tokens
        if wanted:
            raise ValueError("sanitize_control_tokens does not work with a chat template that is a Python class")
        return False

    def _arguments(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        for name in sorted(_RESERVED & variables.keys()):
            raise ValueError(f"{name} cannot be an argument of the chat template")
        arguments = plain(dict(variables))
        arguments.pop("sanitize_control_tokens", None)
        if arguments.get("add_generation_prompt") is None:
            arguments["add_generation_prompt"] = not arguments.get("continue_final_message")
        name = "tool_use" if arguments.get("tools") and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError(
                "this model has no chat template, so it cannot take messages; "
                "send plain text, or supply a template (chat_template_config, --chat-template)"
            )
        return arguments | {"chat_template": self.sources[name]}

    def _render(self, messages: Sequence[Any], arguments: dict[str, Any]) -> tuple[str, list[Turn]]:
        """The text, and the turns in the form that the template took."""
        turns = turns_of(messages)
        if self._in_python is not None:
            return _run_python_template(self._in_python, turns, arguments), turns
        if self.config.meta_instruction is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.config.meta_instruction})
        refusals = []
        for form in argument_forms(turns):
            try:
                return self._apply(form, arguments, tokenize=False), form
            except ValueError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _apply(self, turns: list[Turn], arguments: dict[str, Any], **mode: bool) -> Any:
        from jinja2 import TemplateSyntaxError

        quiet = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        try:
            return self._tokenizer.pretrained.apply_chat_template(turns, **arguments, **mode, **quiet)
        except TemplateSyntaxError as error:
            raise _BadTemplate(f"the chat template, line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, and may raise anything on odd messages
            raise ValueError(f"the chat template refused the conversation: {error}") from None

    def _check_syntax(self, source: str) -> None:
        try:
            self._apply([{"role": "user", "content": ""}], {"chat_template": source}, tokenize=False)
        except _BadTemplate:
            raise
        except ValueError:  # it compiled, and wants another conversation
            pass


def check_turn_count(messages: Sequence[Any], session_len: int | None) -> None:
    if session_len is not None and len(messages) > session_len:
        raise PromptTooLong(f"the conversation has {len(messages)} messages, and session_len is {session_len}")


def _run_python_template(template: BaseChatTemplate, turns: list[Turn], arguments: dict[str, Any]) -> str:
    variables = {name: value for name, value in arguments.items() if name != "chat_template"}
    try:
        return template.messages2prompt(turns, **variables)
    except (LookupError, TypeError, AssertionError) as error:
        raise ValueError(f"the chat template refused the conversation: {error!r}") from error


class _BadTemplate(ValueError):
    """The template is not valid Jinja."""
