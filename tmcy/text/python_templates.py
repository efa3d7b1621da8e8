"""Chat templates that are written as Python classes and chosen by name, with LMDeploy's interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class BaseChatTemplate:
    """A template made of the text before and after each turn. `ChatTemplateConfig` describes the fields.

    A subclass gives its own defaults, or overrides `get_prompt` or `messages2prompt`.
    """

    def __init__(
        self,
        system: str = "",
        meta_instruction: str | None = "",
        eosys: str = "",
        user: str = "",
        eoh: str = "",
        assistant: str = "",
        eoa: str = "",
        separator: str = "",
        tool: str = "",
        eotool: str = "",
        capability: str = "chat",
        stop_words: list[str] | None = None,
        **unused: Any,
    ) -> None:
        self.system, self.meta_instruction, self.eosys = system, meta_instruction, eosys
        self.user, self.eoh, self.tool, self.eotool = user, eoh, tool, eotool
        self.assistant, self.eoa, self.separator = assistant, eoa, separator
        self.capability, self.stop_words = capability, stop_words

    def get_prompt(self, prompt: str) -> str:
        """The text for a conversation that is one user's turn."""
        return prompt if self.capability == "completion" else self._joined([{"role": "user", "content": prompt}])

    def messages2prompt(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The text for a conversation. If the last turn is the assistant's, it stays open."""
        if isinstance(messages, str):
            return self.get_prompt(messages)
        is_one_turn = [message["role"] for message in messages] == ["user"]
        return self.get_prompt(messages[0]["content"]) if is_one_turn else self._joined(messages)

    def _joined(self, messages: Sequence[Mapping[str, Any]]) -> str:
        markers = {
            "system": (self.system, self.eosys),
            "user": (self.user, self.eoh),
            "tool": (self.tool, self.eotool),
            "assistant": (self.assistant, self.eoa + self.separator),
        }
        turns = [(message["role"], message["content"]) for message in messages]
        if self.meta_instruction is not None and turns[0][0] != "system":
            turns.insert(0, ("system", self.meta_instruction))
        opening = turns.pop()[1] if turns[-1][0] == "assistant" else ""
        return "".join(f"{markers[role][0]}{text}{markers[role][1]}" for role, text in turns) + self.assistant + opening


class TemplateRegistry:
    """Template classes, by the `model_name` that a `ChatTemplateConfig` gives."""

    def __init__(self) -> None:
        self.module_dict: dict[str, type[BaseChatTemplate]] = {}

    def register_module(
        self, name: str | Sequence[str] | None = None, force: bool = False
    ) -> Callable[[type[BaseChatTemplate]], type[BaseChatTemplate]]:
        """A class decorator. The name defaults to the class's own; `force` replaces a class of that name."""

        def register(template: type[BaseChatTemplate]) -> type[BaseChatTemplate]:
            for each in [name] if isinstance(name, str) else name or [template.__name__]:
                if each in self.module_dict and not force:
                    raise KeyError(f"a chat template called {each!r} is registered already")
                self.module_dict[each] = template
            return template

        return register

    def get(self, name: str | None) -> type[BaseChatTemplate] | None:
        return self.module_dict.get(name or "")


MODELS = TemplateRegistry()
