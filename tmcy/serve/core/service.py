"""The model as the protocols see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tmcy.core import checks
from tmcy.core.files import read_settings
from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import Pipeline
from tmcy.pipeline.job import Job
from tmcy.serve.core.admission import Admission
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.log import OperatorLog
from tmcy.serve.core.metrics import Metrics
from tmcy.serve.core.wire import Json
from tmcy.serve.settings import MAX_COUNTED_TOKENS, ServerSettings
from tmcy.text.parsing import ToolUse
from tmcy.text.tokenizer import PromptTooLong

_OPENAI_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass
class Conversation:
    """What each chat protocol translates its request to. Messages and tools are in Chat Completions' form.

    Attributes:
        variables: For the chat template.
        split_reasoning: Whether reasoning is told apart from the text. None leaves that to the server's settings.
    """

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_calls: bool = True
    variables: Json = field(default_factory=dict)
    split_reasoning: bool | None = None
    add_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("the conversation has no messages")


class Service:
    """One pipeline under one operator's settings.

    Attributes:
        defaults: The sampling settings of a request that gives none.
        countable_tokens: The most that `encode` makes.
    """

    def __init__(self, pipe: Pipeline, settings: ServerSettings) -> None:
        self.pipe = pipe
        self.settings = settings
        self.defaults = _OPENAI_DEFAULTS | (_model_defaults(pipe.engine.model_dir) if settings.model_defaults else {})
        self.chat_format = pipe.chat_format.with_parsers(settings.tool_call_parser, settings.reasoning_parser)
        self.admission = Admission(settings)
        self.metrics = Metrics(pipe.engine)
        self.log = OperatorLog(self.metrics, self.admission, settings.log_interval)
        self.model_names = [settings.model_name, *settings.model_aliases]
        for name in pipe.engine.adapter_names:
            self.check_adapter_name(name)
        self._session_len = pipe.engine.session_len
        self.countable_tokens = max(MAX_COUNTED_TOKENS, 2 * self._session_len)

    def resolve_model(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself. Any other name is a 404."""
        if name is None or name in self.model_names:
            return None
        if name not in (adapters := self.pipe.engine.adapter_names):
            known = ", ".join(map(repr, [self.settings.model_name, *adapters]))
            message = f"there is no model {checks.show(name)}; this server has {known}"
            raise ApiError(404, message, "model_not_found", "model")
        return name

    def check_adapter_name(self, name: str) -> None:
        if name in self.model_names and name != self.pipe.engine.default_adapter:
            raise ValueError(f"an adapter cannot have the model's own name, {name!r}")

    def text_job(
        self, prompt: str | Sequence[int], config: GenerationConfig, add_special_tokens: bool | None = None
    ) -> Job:
        """The job that continues a text, or ids, with no chat template."""
        self._check_logprobs(config)
        if not isinstance(prompt, str) and len(prompt) > self._session_len:  # before they are copied
            raise PromptTooLong(f"the input has {len(prompt)} tokens, and session_len is {self._session_len}")
        return self.pipe.job_maker.make(prompt, config, False, add_special_tokens=add_special_tokens)

    def chat_job(self, chat: Conversation, config: GenerationConfig) -> Job:
        """The job of the assistant's next turn. Its `plan` parses the answer."""
        self._check_logprobs(config)
        return self.pipe.job_maker.make(
            chat.messages,
            config,
            True,
            self._template_variables(chat),
            add_special_tokens=chat.add_special_tokens,
            chat_format=self.chat_format,
            tool_use=ToolUse(chat.tools, chat.tool_choice, chat.parallel_calls),
            split_reasoning=chat.split_reasoning,
        )

    def encode(self, prompt: str | Conversation, add_special_tokens: bool | None = None) -> list[int]:
        """The ids that a job would have. They may exceed the context, so that a client can learn by how much."""
        encode, limit = self.pipe.job_maker.encode, self.countable_tokens
        try:
            if isinstance(prompt, str):
                return encode(prompt, False, add_special_tokens=add_special_tokens, limit=limit)
            return encode(
                prompt.messages,
                True,
                self._template_variables(prompt),
                add_special_tokens=prompt.add_special_tokens,
                chat_format=self.chat_format,
                limit=limit,
            )
        except PromptTooLong:
            raise PromptTooLong(f"the input has more than {limit} tokens, the most that are counted") from None

    def _template_variables(self, chat: Conversation) -> Json:
        variables: Json = ({"tools": chat.tools} if chat.tools else {}) | chat.variables
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = self.chat_format.nearest_effort(variables["reasoning_effort"])
        return variables

    def _check_logprobs(self, config: GenerationConfig) -> None:
        asked, limit = max(config.logprobs or 0, config.prompt_logprobs or 0), self.settings.max_logprobs
        if asked > limit:
            raise ApiError(400, f"the request asks for {asked} logprobs a token, and the limit is {limit}")


def _model_defaults(directory: Path) -> Json:
    def sampling_part(given: Mapping[str, Any]) -> Json:
        defaults = {name: given[name] for name in _OPENAI_DEFAULTS if given.get(name) is not None}
        GenerationConfig(**defaults)  # a bad one is reported now, and not to every client
        return defaults

    path = directory / "generation_config.json"
    return read_settings(path, sampling_part) if path.is_file() else {}
