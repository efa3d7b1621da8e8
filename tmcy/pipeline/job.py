"""From a prompt and a config, which may speak of text, to a job, whose engine part speaks only of ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline.prompts import one_prompt
from tmcy.pipeline.session import Session
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.grammar import text_without
from tmcy.text.tokenizer import Tokenizer


@dataclass
class Job:
    """One answer to be generated.

    Attributes:
        asked: The caller's config.
        config: What the engine is given.
        spellings: The bytes that each id adds to the answer's text.
        stop_strings: Matched on the text, by the pipeline.
        stop_phrases: The ids on which the engine will stop, EOS included.
        drops_first_space: The tokenizer's space before a text is no part of this answer. It is part of
            one that continues the prompt's text, or that a grammar has spelt out.
        keeps_stop_ids: Report the stop token among the ids, though not in the text.
    """

    input_ids: list[int]
    asked: GenerationConfig
    config: GenerationConfig
    spellings: Mapping[int, bytes]
    stop_strings: list[str]
    stop_phrases: list[tuple[int, ...]]
    drops_first_space: bool
    keeps_stop_ids: bool = False
    index: int = 0
    choice: int = 0
    session: Session | None = None

    def choices(self) -> Iterator[Job]:
        """This job, once for each of its `n` answers."""
        yield self
        for choice in range(1, self.asked.n):
            yield replace(self, config=config_of_choice(self.config, choice), choice=choice)


def config_of_choice(config: GenerationConfig, choice: int) -> GenerationConfig:
    """The config of one answer out of `n`. Choice i draws with `random_seed + i`."""
    seed = config.random_seed
    return config.snapshot(n=1, random_seed=None if seed is None else (seed + choice) % 2**64)


class JobMaker:
    """Makes jobs for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: Sequence[int], session_len: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._eos_ids = list(eos_ids)
        self._session_len = session_len

    def make(
        self,
        prompt: Any,
        config: GenerationConfig,
        templated: bool,
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool | None = None,
    ) -> Job:
        """Raises ValueError if the prompt or the config is unusable. See `encode` for the other arguments."""
        asked, variables = config.snapshot(), variables or {}
        prompt = self._wrapped(prompt, templated)
        input_ids = self._encode(prompt, variables, add_special_tokens, self._session_len)
        stop_strings, stop_ids = self._sort_stops(asked)
        lowered = asked.snapshot(
            n=1, stop_words=None, bad_words=None, return_ppl=False, stop_token_ids=stop_ids, **self._bans(asked)
        )
        if asked.return_ppl:
            if len(input_ids) < 2:
                raise ValueError(f"scoring needs a prompt of at least 2 tokens, not {len(input_ids)}")
            lowered.prompt_logprobs = asked.prompt_logprobs or 0
        phrases = lowered.stop_phrases + [(token,) for token in self._eos_ids if not asked.ignore_eos]
        starts_turn = _is_conversation(prompt) and not variables.get("continue_final_message")
        drops_first_space = self._tokenizer.prefixes_space and starts_turn and not _has_grammar(asked)
        spellings = self._tokenizer.plain_spellings if asked.skip_special_tokens else self._tokenizer.spellings
        return Job(input_ids, asked, lowered, spellings, stop_strings, phrases, drops_first_space)

    def encode(
        self,
        prompt: Any,
        templated: bool,
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """A prompt's ids.

        Args:
            templated: Wrap a text in the chat template, as a user's turn.
            variables: For the chat template.
            add_special_tokens: Let the tokenizer add its BOS. By default it does so for a text, and not for a template.
            limit: A text with far more tokens raises PromptTooLong, before most of it is tokenised.
        """
        return self._encode(self._wrapped(prompt, templated), variables or {}, add_special_tokens, limit)

    def _wrapped(self, prompt: Any, templated: bool) -> str | list[Any]:
        prompt = one_prompt(prompt)
        return self._template.wrap(prompt) if isinstance(prompt, str) and templated else prompt

    def _encode(
        self, prompt: str | list[Any], variables: Mapping[str, Any], special: bool | None, limit: int | None
    ) -> list[int]:
        if not isinstance(prompt, str):
            return self._template.prompt_ids(prompt, variables, special, limit) if _is_conversation(prompt) else prompt
        if limit is not None:
            self._tokenizer.check_fits(prompt, limit)
        return self._tokenizer.encode(prompt, special is not False)

    def _sort_stops(self, config: GenerationConfig) -> tuple[list[str], list[Any] | None]:
        """Stop strings and stop ids. A special token may not show in the text, so it is stopped by its id."""
        strings, ids = [], list(config.stop_token_ids or ())
        for word in config.stop_words or self._template.config.stop_words or ():
            token = self._tokenizer.added_ids.get(word)
            if token is None or self._tokenizer.plain_spellings[token]:
                strings.append(word)
            else:
                ids.append(token)
        return strings, ids or None

    def _bans(self, config: GenerationConfig) -> dict[str, Any]:
        """The settings that keep `bad_words` out.

        Banning a word's usual ids is not enough: the model spells it with others. A grammar sees the text.
        """
        if not config.bad_words:
            return {}
        if _has_grammar(config):
            raise ValueError("bad_words and response_format cannot be combined; use bad_token_ids")
        added = self._tokenizer.added_ids
        # A grammar does not see special tokens, so a word that has one is also banned by its ids.
        banned: list[Any] = [
            added[word] if word in added else self._tokenizer.encode(word, add_special_tokens=False)
            for word in config.bad_words
            if word in added or self._tokenizer.special_tokens_in(word)
        ]
        if config.ignore_eos:
            banned += self._eos_ids  # a grammar cannot go on after one
        return {
            "bad_token_ids": [*(config.bad_token_ids or ()), *banned],
            "response_format": text_without(config.bad_words, set(added.values()) - set(self._eos_ids)),
        }


def _has_grammar(config: GenerationConfig) -> bool:
    return config.response_format is not None and config.response_format.get("type") != "text"


def _is_conversation(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
