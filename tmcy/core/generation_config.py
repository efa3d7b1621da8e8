"""What one request asks of generation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from tmcy.backend.layouts import MAX_LOGPROBS, MAX_PREFIX_TOKENS, MAX_RULES
from tmcy.core import checks

GREEDY_TEMPERATURE = 1e-5
"""Temperatures up to this one choose the most likely token."""

_LARGEST = 1e30  # a factor or bias that float32 still holds
_POSITIONS = (None, "all", "generation")


@dataclass
class GenerationConfig:
    """Sampling, stopping and outputs for one request, with LMDeploy's field names and defaults.

    A malformed value raises ValueError here. Token ids are checked against the vocabulary when the
    request is submitted. Fields may be assigned later; whoever uses the config takes `snapshot()`.

    Attributes:
        n: Answers for each prompt. Pipeline only.
        max_new_tokens: None fills the context; 0 only scores the prompt.
        do_sample: False is greedy: temperature, top_k, top_p and min_p do not apply. Penalties do.
        top_k: 0 or -1 keeps every token.
        random_seed: The sampled tokens depend on this and the position alone. None takes a fresh seed.
        stop_words: Text that ends the answer, however it is split into tokens. Pipeline only.
        bad_words: Text that the answer may not contain. Pipeline only.
        stop_token_ids: Each entry is an id, or a list of ids that must appear in a row.
        bad_token_ids: Likewise. The last id of an entry is never sampled after the others.
        min_new_tokens: That many tokens are generated before an EOS or stop id is allowed.
        logprobs: Alternatives to report beside each generated token; 0 reports that token alone.
        prompt_logprobs: The same for each prompt token after the first.
        logprobs_mode: "raw" is the model's own distribution, "processed" the one sampled from.
        response_format: A grammar, in one of the spellings of `tmcy.text.grammar`.
        output_logits: Return logits for "all" positions, or from the last of the prompt ("generation").
        output_last_hidden_state: Likewise for the hidden state after the final norm.
        return_ppl: Report the prompt's mean cross-entropy. Pipeline only.
        priority: Requests with a lower number run first, and may preempt the others.
        cache_salt: Requests share cached prefixes only with those that have the same salt.
        logprob_start_len: Score only the input's tokens after this index, so that the cache can serve those before
            it. It turns `prompt_logprobs` on, by default with the alternatives of `logprobs`. -1 is off.
        output_hidden_states: Like `output_last_hidden_state`, for each of `hidden_layers`.
        hidden_layers: Indices into transformers' `hidden_states`: 0 is the embeddings, and -1 the last hidden
            state. None is all of them.
    """

    n: int = 1
    max_new_tokens: int | None = 512
    do_sample: bool = False
    top_p: float = 1.0
    top_k: int = 50
    min_p: float = 0.0
    temperature: float = 0.8
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    random_seed: int | None = None
    stop_words: list[str] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[Any] | None = None
    bad_token_ids: list[Any] | None = None
    min_new_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    logits_processors: None = None
    output_logits: Literal["all", "generation"] | None = None
    output_last_hidden_state: Literal["all", "generation"] | None = None
    include_stop_str_in_output: bool = False
    return_ppl: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    priority: int = 0
    cache_salt: str | None = None
    logprob_start_len: int = -1
    output_hidden_states: Literal["all", "generation"] | None = None
    hidden_layers: list[int] | None = None

    def __post_init__(self) -> None:
        self._check_lengths()
        self._check_sampling()
        self._check_rules()
        self._check_outputs()
        self._check_scheduling()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> GenerationConfig:
        """Like the constructor, but an unknown key is a ValueError that suggests the nearest name."""
        checks.known_keys("generation setting", values, FIELD_NAMES)
        return cls(**values)

    def snapshot(self, **changes: Any) -> GenerationConfig:
        """A checked copy, which later changes to this config or to its lists do not reach."""
        return GenerationConfig.from_dict({**self.__dict__, **changes})

    @property
    def greedy(self) -> bool:
        """Whether these settings always choose the most likely token."""
        return not self.do_sample or self.temperature <= GREEDY_TEMPERATURE or self.top_k == 1 or self.top_p == 0

    @property
    def prompt_alternatives(self) -> int | None:
        """The alternatives to report beside each scored token of the prompt, or None if it is not scored."""
        if self.prompt_logprobs is None and self.logprob_start_len >= 0:
            return self.logprobs or 0
        return self.prompt_logprobs

    @property
    def stop_phrases(self) -> list[tuple[int, ...]]:
        """`stop_token_ids`, with every entry as a tuple."""
        return _as_phrases(self.stop_token_ids)

    @property
    def bad_phrases(self) -> list[tuple[int, ...]]:
        """`bad_token_ids`, with every entry as a tuple."""
        return _as_phrases(self.bad_token_ids)

    def _check_lengths(self) -> None:
        self.n = checks.integer("n", self.n, 1)
        self.ignore_eos = checks.flag("ignore_eos", self.ignore_eos)
        if self.max_new_tokens is not None:
            self.max_new_tokens = checks.integer("max_new_tokens", self.max_new_tokens, 0)
        if self.min_new_tokens is not None:
            self.min_new_tokens = checks.integer("min_new_tokens", self.min_new_tokens, 0)
            if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
                raise ValueError(
                    f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})"
                )

    def _check_sampling(self) -> None:
        self.do_sample = checks.flag("do_sample", self.do_sample)
        self.temperature = checks.number("temperature", self.temperature, 0, _LARGEST)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)
        if self.random_seed is not None:
            self.random_seed = checks.integer("random_seed", self.random_seed, -(2**63), 2**64 - 1) % 2**64
        if self.logits_processors:
            raise ValueError(
                "logits_processors is not supported, because sampling runs on the device; "
                "use logit_bias, bad_token_ids or response_format"
            )

    def _check_rules(self) -> None:
        if self.stop_words is not None:
            self.stop_words = _words("stop_words", self.stop_words)
        if self.bad_words is not None:
            self.bad_words = _words("bad_words", self.bad_words)
        if self.response_format is not None and not isinstance(self.response_format, Mapping):
            raise ValueError(f"response_format must be a dict, not {checks.show(self.response_format)}")
        if self.stop_token_ids is None and self.bad_token_ids is None and self.logit_bias is None:
            return
        if self.stop_token_ids is not None:
            self.stop_token_ids = _token_entries("stop_token_ids", self.stop_token_ids)
        if self.bad_token_ids is not None:
            self.bad_token_ids = _token_entries("bad_token_ids", self.bad_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        phrases = self.stop_phrases + self.bad_phrases
        if (rules := len(phrases) + len(self.logit_bias or ())) > MAX_RULES:
            raise ValueError(
                f"stop_token_ids, bad_token_ids and logit_bias have {rules} entries together; the limit is {MAX_RULES}"
            )
        if (leading := sum(len(phrase) - 1 for phrase in phrases)) > MAX_PREFIX_TOKENS:
            raise ValueError(
                f"the phrases in stop_token_ids and bad_token_ids have {leading} leading tokens together; "
                f"the limit is {MAX_PREFIX_TOKENS}"
            )

    def _check_scheduling(self) -> None:
        self.priority = checks.integer("priority", self.priority, -(2**63), 2**63 - 1)
        if not isinstance(self.cache_salt, str | None):
            raise ValueError(f"cache_salt must be a string, not {checks.show(self.cache_salt)}")

    def _check_outputs(self) -> None:
        if self.logprobs is not None:
            self.logprobs = checks.integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = checks.integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        self.logprob_start_len = checks.integer("logprob_start_len", self.logprob_start_len, -1)
        checks.choice("output_hidden_states", self.output_hidden_states, _POSITIONS)
        if self.hidden_layers is not None:
            self.hidden_layers = _layers(self.hidden_layers)
            if self.output_hidden_states is None:
                raise ValueError("hidden_layers needs output_hidden_states, 'all' or 'generation'")
        checks.choice("logprobs_mode", self.logprobs_mode, ("raw", "processed"))
        checks.choice("output_logits", self.output_logits, _POSITIONS)
        checks.choice("output_last_hidden_state", self.output_last_hidden_state, _POSITIONS)
        for name in (
            "skip_special_tokens",
            "spaces_between_special_tokens",
            "include_stop_str_in_output",
            "return_ppl",
        ):
            setattr(self, name, checks.flag(name, getattr(self, name)))


FIELD_NAMES = dict.fromkeys(field.name for field in fields(GenerationConfig)).keys()


def _as_phrases(entries: list[Any] | None) -> list[tuple[int, ...]]:
    return [tuple(entry) if _is_list(entry) else (entry,) for entry in entries or ()]


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping))


def _words(name: str, words: Any) -> list[str]:
    if not isinstance(words, str) and not _is_list(words):
        raise ValueError(f"{name} must be a list of strings, not {checks.show(words)}")
    listed = [words] if isinstance(words, str) else list(words)
    for word in listed:
        if not isinstance(word, str) or not word:
            raise ValueError(f"each entry of {name} must be a string that is not empty, not {checks.show(word)}")
    return listed


def _layers(layers: Any) -> list[int]:
    if not _is_list(layers) or not (listed := list(layers)):
        raise ValueError(f"hidden_layers must be a list of one or more indices, not {checks.show(layers)}")
    return [checks.integer("an index in hidden_layers", index, -checks.INT32_MAX) for index in listed]


def _token_entries(name: str, entries: Any) -> list[Any]:
    if not _is_list(entries):
        raise ValueError(f"{name} must be a list of ids, or of lists of ids, not {checks.show(entries)}")

    def token(value: object) -> int:
        return checks.integer(f"an id in {name}", value, 0)

    checked = [[token(value) for value in entry] if _is_list(entry) else token(entry) for entry in entries]
    if [] in checked:
        raise ValueError(f"{name} holds an empty phrase")
    return checked


def _biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must be a dict from token id to bias, not {checks.show(biases)}")
    checked = {}
    for key, bias in biases.items():
        from_json = isinstance(key, str) and key.isdecimal() and len(key) <= 20  # JSON has only string keys
        token = checks.integer("an id in logit_bias", int(key) if from_json else key, 0)
        checked[token] = checks.number(f"logit_bias[{token}]", bias, -_LARGEST, _LARGEST)
    return checked
