"""The parts that the protocols' request bodies are made of."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, StrictStr, model_validator
from pydantic_core import PydanticCustomError, PydanticKnownError

from tmcy.core import checks
from tmcy.core.generation_config import FIELD_NAMES, GenerationConfig
from tmcy.serve.settings import MAX_STOP_LENGTH, MAX_STOPS

T = TypeVar("T")

Many = Annotated[list[T], Field(fail_fast=True)]
"""Every list in a body is one of these. A plain list would build an error for each of a million bad items."""


def _token_ids(ids: Any) -> list[int]:
    """In Python, because pydantic would keep the GIL for all of a million ids."""
    if not isinstance(ids, list):
        raise PydanticKnownError("list_type")
    for position, token in enumerate(ids):
        if type(token) is not int:
            raise PydanticCustomError("token_id", "a token id must be an integer", {"step": position})
    return ids


TokenIds = Annotated[list[int], PlainValidator(_token_ids, json_schema_input_type=Many[int])]
Prompts = StrictStr | TokenIds | Many[StrictStr] | Many[TokenIds]
Count = Annotated[int, Field(ge=0)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]


def prompts_in(given: str | list[Any]) -> list[Any]:
    """Each text or list of ids in a `Prompts`."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given


def ids_in(given: str | list[Any]) -> int:
    return sum(len(prompt) for prompt in prompts_in(given) if isinstance(prompt, list))


class Part(BaseModel):
    """An object within a request. A null means "not given". Fields that are not named are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if cls.model_config.get("extra") == "forbid":  # the first unknown field is enough, and gets a suggestion
            known = _field_names(cls)
            if (unknown := next((name[:100] for name in given if name not in known), None)) is not None:
                try:
                    checks.known_keys("field", [unknown], known)
                except ValueError as error:
                    context = {"why": str(error), "step": ascii(unknown)[1:-1]}
                    raise PydanticCustomError("unknown_field", "{why}", context) from None
        return given


@cache
def _field_names(kind: type[Part]) -> Collection[str]:
    return dict.fromkeys(field.alias or name for name, field in kind.model_fields.items())


class Body(Part):
    """A whole request. A field that is not named is refused."""

    model_config = ConfigDict(extra="forbid")

    def count_ids(self) -> int:
        """How many token ids it holds as its prompt. They do not count against the limit on values."""
        return 0


class EngineBody(Body):
    """A request that runs on the engine."""

    model: str | None = None
    session_id: int | None = None  # only names the request, for /abort_request

    @property
    def streams(self) -> bool:
        return False


class GenerationBody(EngineBody):
    """The fields that every protocol's request for an answer may have. Most are `GenerationConfig`'s."""

    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Many[Count] | None = None
    ignore_eos: bool | None = None
    min_new_tokens: Count | None = None
    min_tokens: Count | None = None  # vLLM's spelling
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    priority: int | None = None
    cache_salt: str | None = None

    @property
    def streams(self) -> bool:
        return bool(self.stream)

    def generation_config(self, defaults: Mapping[str, Any], **settings: Any) -> GenerationConfig:
        """`settings` go before the request's fields, and those before `defaults`. None is "not given"."""
        given = [
            ("min_new_tokens", self.min_tokens),
            ("random_seed", self.seed),
            ("stop_words", [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]),
            *((name, getattr(self, name)) for name in _CONFIG_FIELDS),
            *settings.items(),
        ]
        chosen = {name: value for name, value in given if value is not None}
        return GenerationConfig(**{"do_sample": True, "max_new_tokens": None, **defaults, **chosen})


_CONFIG_FIELDS = [name for name in GenerationBody.model_fields if name in FIELD_NAMES]


class TemplateFields(Body):
    """The fields beyond a protocol's own that go to the chat template."""

    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def template_variables(self, **variables: Any) -> dict[str, Any]:
        """`variables` are those that the protocol's own fields stand for. None is "not given"."""
        given = [*variables.items(), ("enable_thinking", self.enable_thinking)]
        if variables.get("reasoning_effort") == "none":
            given.insert(0, ("enable_thinking", False))
        return {name: value for name, value in given if value is not None} | (self.chat_template_kwargs or {})
